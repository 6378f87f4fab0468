package history

import (
	"strings"

	"github.com/tidwall/gjson"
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
