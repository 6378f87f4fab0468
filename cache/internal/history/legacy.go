package history

import (
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// currentKey gives a note of the releases up to 31de770, whose keys named no tenant, the key that it has now.
func currentKey(key string, value []byte) string {
	owner, name, _ := strings.Cut(key, "/")
	switch {
	case key == "writes", key == "eviction":
		return "budget/" + key
	case key == "models":
		return "origin/" + key
	case key == "shared.origin":
		return "tier/" + key
	case !strings.Contains(key, "/"):
		return key + "/"
	case owner == "stats":
		return tenantPrefix(Figures, gjson.Get(name, "tenant").Str) + key
	case owner == "requests":
		return tenantPrefix(Requests, name) + "requests/latest"
	case owner == "conversation":
		return tenantPrefix(Requests, gjson.GetBytes(value, "tenant").Str) + key
	case strings.HasPrefix(key, "llamacpp/pairs/"):
		return tenantPrefix(Hints, "") + key
	}
	return key
}

// currentValue takes the tenant and the salt out of those releases' llama.cpp profiles, which no purge removes.
// An engine that has outlived the upgrade then counts as shared by several.
func currentValue(key string, value []byte) []byte {
	if !strings.HasPrefix(key, "llamacpp/profile/") || gjson.GetBytes(value, "Scope.Tenant").Str+gjson.GetBytes(value, "Scope.Salt").Str == "" {
		return value
	}
	value, _ = sjson.SetRawBytes(value, "Scope", []byte("{}")) // the paths are valid
	value, _ = sjson.SetBytes(value, "Mixed", true)
	return value
}
