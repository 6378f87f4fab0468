package boltfile

import (
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"
)

// Key encodes a number so that keys sort as numbers do.
func Key(v uint64) []byte { return binary.BigEndian.AppendUint64(nil, v) }

// Seal appends a checksum, because bbolt has none for data pages.
func Seal(b []byte) []byte { return binary.BigEndian.AppendUint64(b, xxhash.Sum64(b)) }

// Unseal returns what Seal was given, or ErrDamaged.
func Unseal(b []byte) ([]byte, error) {
	end := len(b) - 8
	if end < 0 || xxhash.Sum64(b[:end]) != binary.BigEndian.Uint64(b[end:]) {
		return nil, fmt.Errorf("%w: a record fails its checksum", ErrDamaged)
	}
	return b[:end], nil
}

// PutJSON stores v as sealed JSON.
func PutJSON(bucket *bolt.Bucket, key []byte, v any) error {
	b, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return bucket.Put(key, Seal(b))
}

// UnsealJSON decodes what PutJSON stored.
func UnsealJSON(sealed []byte, v any) error {
	b, err := Unseal(sealed)
	if err != nil {
		return err
	}
	return json.Unmarshal(b, v)
}
