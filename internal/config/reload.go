package config

import (
	"cmp"
	"reflect"
	"strings"
)

// NeedRestart names the keys that have changed and that a reload does not apply: all whose field lacks the tag `reload`.
func NeedRestart(before, after Config) (keys []string) {
	var compare func(table string, a, b reflect.Value)
	compare = func(table string, a, b reflect.Value) {
		for i := range a.NumField() {
			field := a.Type().Field(i)
			name, _, _ := strings.Cut(cmp.Or(field.Tag.Get("toml"), strings.ToLower(field.Name)), ",")
			switch {
			case field.Tag.Get("reload") != "", reflect.DeepEqual(a.Field(i).Interface(), b.Field(i).Interface()):
			case field.Anonymous:
				compare(table, a.Field(i), b.Field(i))
			case table == "" && field.Type.Kind() == reflect.Struct:
				compare(name+".", a.Field(i), b.Field(i))
			default:
				keys = append(keys, table+name)
			}
		}
	}
	compare("", reflect.ValueOf(before), reflect.ValueOf(after))
	return keys
}
