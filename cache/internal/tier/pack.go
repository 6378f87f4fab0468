package tier

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strconv"
	"time"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/history"
)

const (
	// A new format gets a new folder, so that releases can share a bucket.
	packFolder  = "v1/"
	dataSuffix  = ".pack"
	indexSuffix = ".index"

	maxIndexBytes = 64 << 20
)

// packID is the upload's time, a hash of the tenant and a random number, so ids sort by age.
type packID string

var packName = regexp.MustCompile(`^` + packFolder + `([0-7][0-9a-f]{15}(?:-[0-9a-f]{16}){2})(\.pack|\.index)$`)

func newPackID(tenant string, at time.Time) packID {
	return packID(fmt.Sprintf("%s-%s-%016x", timeTag(at), tenantTag(tenant), rand.Uint64()))
}

// renewed names a new pack of the same tenant.
func (id packID) renewed() packID {
	return packID(fmt.Sprintf("%s-%s-%016x", timeTag(time.Now()), id[17:33], rand.Uint64()))
}

func timeTag(at time.Time) string { return fmt.Sprintf("%016x", max(at.UnixNano(), 0)) }

func tenantTag(tenant string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(tenant))) }

func (id packID) age() time.Duration {
	nanoseconds, _ := strconv.ParseInt(string(id[:16]), 16, 64) // packName has checked it
	return time.Since(time.Unix(0, nanoseconds))
}

// belongsTo takes nil for every tenant.
func (id packID) belongsTo(tenant *string) bool {
	return tenant == nil || string(id[17:33]) == tenantTag(*tenant)
}

func (id packID) data() string  { return packFolder + string(id) + dataSuffix }
func (id packID) index() string { return packFolder + string(id) + indexSuffix }

// packIndex describes a pack, whose data is its nodes' payloads end to end.
type packIndex struct {
	Origin  string             `json:"origin"`
	Nodes   []*blocks.Node     `json:"nodes"` // each with its offset in the data as its payload
	Records []history.Stored   `json:"records"`
	Prefill map[string]float64 `json:"prefill"`          // tokens a second, by fingerprint, on the uploader's engines
	Models  map[uint64]Model   `json:"models,omitempty"` // by the keys of the nodes' namespaces
	Probes  probes             `json:"probes,omitempty"` // of those models that have one
}

// Model lets a store purge KV whose namespace it has never seen.
type Model struct {
	Fingerprint string `json:"fingerprint"`
	Label       string `json:"label"`
}

func decodePackIndex(sealed []byte) (index packIndex, err error) {
	if err := boltfile.UnsealJSON(sealed, &index); err != nil {
		return packIndex{}, err
	}
	for _, n := range index.Nodes {
		if n == nil || n.Kind == blocks.KindBlock && n.Size > blocks.MaxBlockBytes {
			return packIndex{}, fmt.Errorf("%w: a block is missing or too large", boltfile.ErrDamaged)
		}
	}
	return index, nil
}
