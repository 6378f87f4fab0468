package pool

import "context"

const maxPrefetches = 4

func (r *Replica) noteWanted(Query)                {}
func (p *Pool) prefetch(context.Context, *Replica) {}
