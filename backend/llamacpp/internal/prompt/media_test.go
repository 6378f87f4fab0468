package prompt

import (
	"reflect"
	"slices"
	"testing"

	"rekindle/cache"
)

func TestEachFilesExpansionIsFoundBetweenTheTexts(t *testing.T) {
	const open, between, closing = 90, 91, 92
	// The first image has two tiles. It comes twice in a row, and then another follows a text that looks like a closing token.
	made := Prompt{
		Tokens: []int32{1, open, -1, between, -1, closing, open, -1, between, -1, closing, closing, open, -1, -1, closing, 2, 3, 4},
		Media:  []Chunk{{2, 1, []byte("aa")}, {4, 1, []byte("aa")}, {7, 1, []byte("aa")}, {9, 1, []byte("aa")}, {13, 2, []byte("bb")}},
	}
	tiled := expansion{[]int32{open, -1, between, -1, closing}, []Chunk{{1, 1, []byte("aa")}, {3, 1, []byte("aa")}}}
	want := []placedExpansion{{tiled, 1}, {tiled, 6}, {expansion{[]int32{open, -1, -1, closing}, []Chunk{{1, 2, []byte("bb")}}}, 12}}
	texts := [][]int32{{1}, nil, {closing}, {2, 3}}
	if got := expansionsIn(Rendering{texts: texts, files: []string{"aa", "aa", "bb"}}, made); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
	if got := expansionsIn(Rendering{texts: texts, files: []string{"aa", "aa", "cc"}}, made); !reflect.DeepEqual(got, want[:2]) {
		t.Errorf("with another last file, got %v", got)
	}
}

// The values are those of the released code. Others would orphan every stored image.
func TestTheKeysOfImagesNeverChange(t *testing.T) {
	key := (&Reader{Projector: "p"}).expansionKey(cache.Namespace{}, []int32{1, 2}, "file")
	if want := []int32{266233087, -1902107507, 327911365, -1249309268, -439457715, 524302094, 1340109971, -482082274}; !slices.Equal(key.Tokens, want) || MediaVariant != "media" {
		t.Errorf("an expansion's key is %v", key.Tokens)
	}
	p := Prompt{Tokens: []int32{-1, -1, -1}, Media: []Chunk{{0, 3, []byte("d")}}}
	if p.KeyMedia("p"); !slices.Equal(p.Tokens, []int32{-386843324, -86533988, -1865813937}) {
		t.Errorf("an image's positions are %v", p.Tokens)
	}
}
