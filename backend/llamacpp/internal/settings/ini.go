package settings

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// llama.cpp's grammar (common/preset.cpp) is narrower than that of INI libraries, and differs from theirs where it matters:
// a value has no quotes or escapes and ends at any ; or #, and a section that is named again starts afresh.
var (
	lineEnd    = regexp.MustCompile(`\r\n|\n|\r`)
	headerLine = regexp.MustCompile(`^\[[ \t]*([^\]]+)\][ \t]*([;#].*)?$`)
	entryLine  = regexp.MustCompile(`^([a-zA-Z_][a-zA-Z0-9_.-]*)[ \t]*=([^;#]*)`)
	emptyLine  = regexp.MustCompile(`^[ \t]*([;#].*)?$`)
)

type entry struct{ key, value string }

// section has its entries in the order of their keys. Of two names for one setting, the engine takes the later in that order.
type section = []entry

// parseINI returns the two sections that the engine applies, in that order: [*], and [default], in which a file begins.
func parseINI(text string) ([]section, error) {
	current := map[string]string{}
	named := map[string]map[string]string{"default": current}
	for i, line := range lineEnd.Split(text, -1) {
		if m := headerLine.FindStringSubmatch(line); m != nil {
			current = map[string]string{}
			named[m[1]] = current
		} else if m := entryLine.FindStringSubmatch(line); m != nil {
			current[m[1]] = strings.Trim(m[2], " \t")
		} else if !emptyLine.MatchString(line) {
			return nil, fmt.Errorf("line %d is neither `[section]` nor `key = value` from its first column, in UTF-8 without a byte order mark", i+1)
		}
	}
	var sections []section
	for _, name := range []string{"*", "default"} {
		var entries section
		for _, key := range slices.Sorted(maps.Keys(named[name])) {
			entries = append(entries, entry{key, named[name][key]})
		}
		sections = append(sections, entries)
	}
	return sections, nil
}
