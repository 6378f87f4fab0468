package stats

import "cmp"

// askOperator stands for advice that only whoever has the config or the engines can follow.
const askOperator = "Tell whoever runs this proxy."

// ForTenant takes out what is the operator's business: the backends' addresses, and advice on running them.
func (r *Report) ForTenant() {
	for _, requests := range [][]Request{r.Recent, r.Earlier} {
		for i := range requests {
			requests[i].Backend, requests[i].Error = "", cmp.Or(requests[i].TenantError, requests[i].Error)
		}
	}
	for i := range r.Running {
		r.Running[i].Backend = ""
	}
	for i := range r.Misses {
		r.Misses[i].Advice = r.Misses[i].tenantAdvice()
	}
	r.Reuse.forTenant()
	if r.Period != nil {
		for _, day := range r.Days {
			day.Reuse.forTenant()
		}
	}
}

func (u Reuse) forTenant() {
	for i := range u.ByReason {
		u.ByReason[i].Advice = u.ByReason[i].tenantAdvice()
	}
}

// tenantAdvice keeps what a client can do about its own prompts.
func (r Reason) tenantAdvice() string {
	advice := r.advice()
	switch {
	case advice == "":
	case r.Cause == NewPrompt:
		return ""
	case r.Cause == Concurrent:
		return "Send one request with the shared beginning first."
	case r.Stabiliser == DropLines:
		return "Move it to the end of the last message."
	case r.Stabiliser == SortTools:
		return "Have the client list its tools in a fixed order."
	case r.Stabiliser != "", r.At == InTemplate, r.Cause != Diverged && r.Pattern != "", r.Cause == Evicted, r.Cause == Restarted, r.Cause == OtherBackend:
		return askOperator
	}
	return advice
}
