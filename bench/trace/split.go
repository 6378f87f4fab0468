package trace

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxRecordBytes = 64 << 20
	maxDepth       = 200
	maxGapBytes    = 1 << 20 // of blank space, titles and comments between two records
	maxTitleLines  = 10
	headBytes      = 4096

	// Past freeBytes, compressed data may grow at most maxExpansion times. Real traces grow 5 to 50 times.
	freeBytes     = 32 << 20
	maxExpansion  = 250
	maxZstdWindow = 128 << 20
)

// otherFormats are what public traces also come as. They are only looked for in a file that has no record.
var otherFormats = []struct {
	start  *regexp.Regexp
	advice string
}{
	{regexp.MustCompile(`^version https://git-lfs`), "this is a Git LFS pointer and not the trace itself; run `git lfs pull`"},
	{regexp.MustCompile(`^PAR1`), "this is a Parquet file; export it as JSON lines"},
	{regexp.MustCompile(`^PK\x03\x04`), "this is a zip archive or a spreadsheet; unpack it, or export it as JSON lines"},
	{
		regexp.MustCompile(`[,;\t|].*[\r\n].*([,;\t|][ "]*\d|\d[ "]*[,;\t|])`),
		`this is a CSV table. Token counts do not say which prompts share a prefix, so they cannot show what a cache would hit; ` +
			`use a JSON trace with "hash_ids", or make one with serve --record`,
	},
}

// openText undoes compression, found by content, and a byte order mark.
func openText(src io.Reader) (text io.Reader, closeText func(), err error) {
	packed := &countingReader{src: src}
	buffered := bufio.NewReader(packed)
	magic, _ := buffered.Peek(4) // a read error comes again with the next read
	text, closeText = buffered, func() {}
	switch {
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		if text, err = gzip.NewReader(buffered); err != nil {
			return nil, nil, fmt.Errorf("damaged gzip data: %w", err)
		}
	case bytes.Equal(magic, []byte{0x28, 0xb5, 0x2f, 0xfd}):
		z, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, nil, err
		}
		text, closeText = z, z.Close
	}
	return transform.NewReader(&bombGuard{countingReader{src: text}, packed}, unicode.BOMOverride(transform.Nop)), closeText, nil
}

type countingReader struct {
	src   io.Reader
	count int64
}

func (c *countingReader) Read(p []byte) (int, error) {
	n, err := c.src.Read(p)
	c.count += int64(n)
	return n, err
}

type bombGuard struct {
	unpacked countingReader
	packed   *countingReader
}

func (g *bombGuard) Read(p []byte) (int, error) {
	if g.unpacked.count > max(freeBytes, maxExpansion*g.packed.count) {
		return 0, fmt.Errorf("the compressed data grows over %d times; if it is a real trace, unpack it first", maxExpansion)
	}
	n, err := g.unpacked.Read(p)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = errors.New("the compressed data is cut short; copy the file again")
	}
	return n, err
}

// splitter cuts text into its top-level JSON objects. They may be one a line,
// indented over many, or the items of one array.
type splitter struct {
	text   *bufio.Reader
	line   int
	last   byte
	titles int
	found  bool
	head   []byte // the start of the text, kept until a record is found
	record []byte
}

func newSplitter(text io.Reader) *splitter {
	return &splitter{text: bufio.NewReaderSize(text, 64<<10), line: 1}
}

func (s *splitter) readByte() (byte, error) {
	c, err := s.text.ReadByte()
	if c == '\r' || c == '\n' && s.last != '\r' {
		s.line++
	}
	s.last = c
	if !s.found && len(s.head) < headBytes {
		s.head = append(s.head, c)
	}
	return c, err
}

// next returns a record, valid until the next call, and the line that it starts on.
func (s *splitter) next() (record []byte, line int, err error) {
	if err := s.skipToRecord(); err != nil {
		for _, other := range otherFormats {
			if !s.found && other.start.Match(s.head) {
				return nil, 1, errors.New(other.advice)
			}
		}
		return nil, s.line, err
	}
	s.found, line = true, s.line
	s.record = append(s.record[:0], '{')
	var inString, escaped bool
	for depth := 1; depth > 0; {
		before := s.last
		c, err := s.readByte()
		switch {
		case errors.Is(err, io.EOF), inString && isNewline(c), c == '{' && depth == 1 && isNewline(before):
			return nil, line, errors.New("the record is cut short; complete or delete it")
		case err != nil:
			return nil, line, err
		case len(s.record) == maxRecordBytes:
			return nil, line, fmt.Errorf("the record is over the limit of %d MiB", maxRecordBytes>>20)
		case escaped:
			escaped = false
		case inString:
			escaped, inString = c == '\\', c != '"'
		case c == '"':
			inString = true
		case c == '}' || c == ']':
			depth--
		case c == '{' || c == '[':
			if depth++; depth > maxDepth {
				return nil, line, fmt.Errorf("the record is nested over the limit of %d levels", maxDepth)
			}
		}
		s.record = append(s.record, c)
	}
	return s.record, line, nil
}

// skipToRecord reads past the next opening brace. It skips comments and code fences
// anywhere, but other text only above the first record, where it is a title.
func (s *splitter) skipToRecord() error {
	const punctuation = " \t\r\n,[]\x1a\x1e\xef\xbb\xbf" // with the byte order mark of a joined file
	inText := false
	for range maxGapBytes {
		c, err := s.readByte()
		switch {
		case err != nil:
			return err
		case c == 0:
			return errors.New("this is not UTF-8 text; " + formatsHint)
		case inText:
			inText = !isNewline(c)
		case c == '{':
			return nil
		case bytes.IndexByte([]byte(punctuation), c) >= 0:
		case c == '#' || c == '/' || c == '`':
			inText = true
		case !s.found && s.titles < maxTitleLines && !s.recordOnThisLine():
			inText = true
			s.titles++
		default:
			return errors.New("this is not a JSON object; " + formatsHint)
		}
	}
	return fmt.Errorf("no record within %d MiB; %s", maxGapBytes>>20, formatsHint)
}

// recordOnThisLine tells a damaged first record from a title, which is skipped.
func (s *splitter) recordOnThisLine() bool {
	rest, _ := s.text.Peek(s.text.Size()) // whatever is there
	if end := bytes.IndexAny(rest, "\r\n"); end >= 0 {
		rest = rest[:end]
	}
	return bytes.Contains(rest, []byte(`":`)) || bytes.HasSuffix(rest, []byte("}"))
}

func isNewline(c byte) bool { return c == '\n' || c == '\r' }
