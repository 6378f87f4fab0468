package llamacpp

import (
	"reflect"
	"testing"
)

func TestEachFilesExpansionIsFoundBetweenTheTexts(t *testing.T) {
	const open, between, closing = 90, 91, 92
	// The first image has two tiles. It comes twice in a row, and then another follows a text that looks like a closing token.
	made := prompt{
		tokens: []int32{1, open, -1, between, -1, closing, open, -1, between, -1, closing, closing, open, -1, -1, closing, 2, 3, 4},
		media:  []chunk{{2, 1, []byte("aa")}, {4, 1, []byte("aa")}, {7, 1, []byte("aa")}, {9, 1, []byte("aa")}, {13, 2, []byte("bb")}},
	}
	tiled := expansion{[]int32{open, -1, between, -1, closing}, []chunk{{1, 1, []byte("aa")}, {3, 1, []byte("aa")}}}
	want := []placedExpansion{{tiled, 1}, {tiled, 6}, {expansion{[]int32{open, -1, -1, closing}, []chunk{{1, 2, []byte("bb")}}}, 12}}
	texts := [][]int32{{1}, nil, {closing}, {2, 3}}
	if got := expansionsIn(rendering{texts, []string{"aa", "aa", "bb"}}, made); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
	if got := expansionsIn(rendering{texts, []string{"aa", "aa", "cc"}}, made); !reflect.DeepEqual(got, want[:2]) {
		t.Errorf("with another last file, got %v", got)
	}
}
