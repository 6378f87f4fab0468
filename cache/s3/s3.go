// Package s3 gives the cache's shared tier a bucket in any S3-compatible store.
//
// Invariant: it contacts the configured endpoint alone. Credentials come from
// the config or the environment, never from a cloud's metadata service.
package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"
)

// maxSinglePut is under S3's limit of 5 GiB. An upload in one request needs no buffer, and leaves no parts behind if it is cut.
const maxSinglePut = 4 << 30

// Config names a bucket.
type Config struct {
	Endpoint string `toml:"endpoint"`
	Bucket   string `toml:"bucket"`
	Prefix   string `toml:"prefix,omitempty"` // a folder in the bucket
	Region   string `toml:"region,omitempty"` // default: AWS_REGION, or us-east-1
	// Default: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN. With none, requests are unsigned.
	AccessKey string `toml:"access_key,omitempty"`
	SecretKey string `toml:"secret_key,omitempty"`
}

// Bucket implements cache.Bucket.
type Bucket struct {
	core         *minio.Core
	transport    *http.Transport
	name, prefix string
}

// New checks the config. It makes no request.
func New(c Config) (*Bucket, error) {
	endpoint, err := url.Parse(c.Endpoint)
	if err != nil || (endpoint.Scheme != "http" && endpoint.Scheme != "https") || endpoint.Host == "" ||
		strings.Trim(endpoint.Path, "/") != "" || endpoint.User != nil {
		return nil, errors.New(`endpoint must be a URL with no path or password, such as "https://s3.eu-west-1.amazonaws.com" or "http://127.0.0.1:8333"`)
	}
	if err := s3utils.CheckValidBucketName(c.Bucket); err != nil {
		return nil, fmt.Errorf("bucket %q: %w", c.Bucket, err)
	}
	if (c.AccessKey == "") != (c.SecretKey == "") {
		return nil, errors.New("set both access_key and secret_key, or neither to use AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	keys := credentials.NewStaticV4(c.AccessKey, c.SecretKey, "")
	if c.AccessKey == "" {
		keys = credentials.NewEnvAWS()
	}
	b := &Bucket{name: c.Bucket}
	if folder := strings.Trim(c.Prefix, "/"); folder != "" {
		b.prefix = folder + "/"
	}
	secure := endpoint.Scheme == "https"
	if b.transport, err = minio.DefaultTransport(secure); err != nil {
		return nil, err
	}
	b.core, err = minio.NewCore(endpoint.Host, &minio.Options{
		Creds: keys, Secure: secure, Transport: b.transport,
		Region:     cmp.Or(c.Region, os.Getenv("AWS_REGION"), "us-east-1"),
		MaxRetries: 2,
	})
	if err != nil {
		return nil, fmt.Errorf("endpoint: %w", err)
	}
	return b, nil
}

// Create makes the bucket.
func (b *Bucket) Create(ctx context.Context) error {
	return b.core.MakeBucket(ctx, b.name, minio.MakeBucketOptions{})
}

// Put stores an object.
func (b *Bucket) Put(ctx context.Context, name string, size int64, r io.Reader) error {
	_, err := b.core.Client.PutObject(ctx, b.name, b.prefix+name, r, size, minio.PutObjectOptions{
		DisableMultipart:     size <= maxSinglePut,
		DisableContentSha256: true, // readers verify every payload
	})
	return b.explain(err)
}

// Get reads part of an object.
func (b *Bucket) Get(ctx context.Context, name string, offset int64, into []byte) error {
	var opts minio.GetObjectOptions
	if err := opts.SetRange(offset, offset+int64(len(into))-1); err != nil {
		return err
	}
	body, info, _, err := b.core.GetObject(ctx, b.name, b.prefix+name, opts)
	if err == nil {
		defer body.Close()
	}
	status := minio.ToErrorResponse(err).StatusCode
	short := err == nil && info.Size >= 0 && info.Size < int64(len(into))
	if short || status == http.StatusNotFound || status == http.StatusRequestedRangeNotSatisfiable {
		return fmt.Errorf("%s is missing or cut short: %w", name, fs.ErrNotExist)
	}
	if err == nil {
		_, err = io.ReadFull(body, into)
	}
	return b.explain(err)
}

// List visits objects in the order of their names.
func (b *Bucket) List(ctx context.Context, prefix, after string, visit func(name string, size int64)) error {
	opts := minio.ListObjectsOptions{Prefix: b.prefix + prefix, Recursive: true}
	if after != "" {
		opts.StartAfter = b.prefix + after
	}
	for object := range b.core.ListObjectsIter(ctx, b.name, opts) {
		if object.Err != nil {
			return b.explain(object.Err)
		}
		visit(strings.TrimPrefix(object.Key, b.prefix), object.Size)
	}
	return ctx.Err()
}

// Delete removes an object.
func (b *Bucket) Delete(ctx context.Context, name string) error {
	return b.explain(b.core.RemoveObject(ctx, b.name, b.prefix+name, minio.RemoveObjectOptions{}))
}

// Close drops the idle connections.
func (b *Bucket) Close() { b.transport.CloseIdleConnections() }

func (b *Bucket) explain(err error) error {
	if err == nil {
		return nil
	}
	advice := ""
	switch response := minio.ToErrorResponse(err); {
	case response.Code == minio.NoSuchBucket:
		advice = "; create it, or correct shared.bucket"
	case response.StatusCode == http.StatusForbidden:
		advice = "; check shared.access_key, secret_key and region"
	}
	return fmt.Errorf("bucket %s: %w%s", b.name, err, advice)
}
