package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"sync/atomic"

	"rekindle/internal/config"
)

// certificateFiles holds what tls_cert and tls_key had when they were last read.
type certificateFiles struct {
	current atomic.Pointer[tls.Certificate]
}

func (f *certificateFiles) load(c config.Config) error {
	certificate, err := tls.LoadX509KeyPair(c.TLSCert, c.TLSKey)
	if err != nil {
		return fmt.Errorf("cannot use tls_cert and tls_key: %w", err)
	}
	f.current.Store(&certificate)
	return nil
}

// reload takes a renewed certificate. Connections that are open keep the old one.
func (f *certificateFiles) reload(c config.Config) error {
	switch serving, wanted := f.current.Load() != nil, c.TLSCert != ""; {
	case serving != wanted:
		return errors.New("turning TLS on or off needs a restart")
	case wanted:
		return f.load(c)
	}
	return nil
}

func (f *certificateFiles) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return f.current.Load(), nil
}
