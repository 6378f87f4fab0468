package day

import "rekindle/cache"

// Ideal is a cache that forgets nothing and resumes at any token. Its zero value is empty.
type Ideal struct {
	known map[string][][]int32 // by model
}

// Computes returns how many of a prompt's tokens no earlier prompt of that model, with its reply, began with. A model
// never computes a reply's last token, and needs the prompt's last to begin the reply.
func (c *Ideal) Computes(model string, prompt, reply []int32) int {
	reused := 0
	for _, earlier := range c.known[model] {
		reused = max(reused, cache.SharedTokens(earlier, prompt))
	}
	if c.known == nil {
		c.known = map[string][][]int32{}
	}
	c.known[model] = append(c.known[model], append(prompt[:len(prompt):len(prompt)], reply[:max(0, len(reply)-1)]...))
	return max(1, len(prompt)-reused)
}
