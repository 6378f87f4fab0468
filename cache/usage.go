package cache

import "maps"

// Usage is one tenant's share of the store, in bytes.
type Usage struct {
	Bytes int64 `json:"bytes"`
	Quota int64 `json:"quota"` // 0 is none
}

// Usage returns the shares by tenant. It never waits for a commit.
func (s *Store) Usage() map[string]Usage {
	if usage := s.usage.Load(); usage != nil {
		return maps.Clone(*usage)
	}
	return nil
}

// publishUsage leaves the shares where Usage can read them. The caller holds writing.
func (s *Store) publishUsage() {
	usage := map[string]Usage{}
	for tenant, quota := range s.opts.Quotas {
		usage[tenant] = Usage{Quota: quota}
	}
	if s.indexed == s.db.current.Load() { // else the file has been begun again
		for tenant, index := range s.indexes {
			if index.Size() > 0 {
				usage[tenant] = Usage{index.Size(), s.opts.Quotas[tenant]}
			}
		}
	}
	s.usage.Store(&usage)
}
