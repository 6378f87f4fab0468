package day

// The lengths of replies, in tokens.
const (
	beforeCall  = 8
	title       = 8
	answer      = 32
	chatAnswer  = 128
	summary     = 160
	documentLen = 4000 // in words
)

const (
	claude   = "claude"
	codex    = "codex"
	opencode = "opencode"
	// These are no programs: the recorder writes their requests itself.
	chatUser  = "chat"
	otherChat = "other chat"
	reader    = "document"
)

// errand is one message of a user.
type errand struct {
	who     string
	project int
	resumed bool
	// calls is how many times the agent uses a tool before it answers, besides starting its subagents.
	calls     int
	subagents int
	compact   bool
}

// schedule is the day. A seed chooses the projects' files, the tools' calls and the users' words.
// The upgrade comes first, since not every contender can have the older build and its speed.
var schedule = []struct {
	after   Event
	errands []errand
}{
	{Morning, []errand{
		{who: claude, project: 0, calls: 3},
		{who: chatUser}, {who: chatUser},
		{who: opencode, project: 1, calls: 2},
		{who: claude, project: 0, resumed: true, calls: 1},
	}},
	{Upgrade, []errand{
		{who: claude, project: 0, resumed: true, calls: 1, subagents: 3},
		{who: reader}, {who: reader},
		{who: codex, project: 2, calls: 3},
	}},
	{Restart, []errand{
		{who: codex, project: 2, resumed: true, calls: 2},
		{who: chatUser},
		{who: claude, project: 1, calls: 2},
		{who: reader},
	}},
	{SwapAway, []errand{{who: otherChat}, {who: otherChat}}},
	{SwapBack, []errand{
		{who: claude, project: 0, resumed: true, compact: true},
		{who: claude, project: 0, resumed: true, calls: 2},
		{who: reader},
		{who: opencode, project: 1, resumed: true, calls: 1, subagents: 2},
	}},
	{Unload, []errand{
		{who: codex, project: 0, calls: 2},
		{who: chatUser},
		{who: claude, project: 1, resumed: true, subagents: 2},
	}},
	{Restart, []errand{
		{who: opencode, project: 2, calls: 2},
		{who: reader},
		{who: claude, project: 2, calls: 2},
		{who: codex, project: 0, resumed: true, calls: 1},
	}},
}
