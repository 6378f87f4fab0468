package cache

// This file describes what the store writes. Every release opens what an earlier one wrote.
//
// # The directory
//
// Beside kv.db and history.db are pins/, and the proxy's running/, plugin.sock, record.salt,
// responses/, and an engine-*.log and engine-*.json for each engine that it starts.
// `rekindle run` adds run.log, and a cannot-save-* for each command that is known not to save.
//
// Both bbolt files have 4 KiB pages and a meta bucket with the format's number, which is 1.
// The free pages of kv.db may be holes or zeros. bbolt never reads them.
// Integers are big-endian, and "sealed" means followed by its xxhash. The buckets of kv.db are:
//
//	nodes   chain key → sealed: proof, kind (block, snapshot, or path to a snapshot), key, parent,
//	        namespace, payload id, size, time, an xxhash for each piece, tokens
//	edges   parent's key, kind, tokens → chain key; the order puts the closest sibling next to a prompt,
//	        and the value is the xxhash of the key
//	pieces  payload id, piece number → a nested bucket with up to 2 MiB under "d", whose sequence
//	        number is that length
//	staged  payload id of a snapshot whose node is not committed yet; the next start removes it
//	used    chain key → when a chain that ends there was last used
//	spaces  namespace key → sealed JSON: fingerprint, tenant, salt (with any variant after a NUL),
//	        model name, the latest 32 chains
//
// A chain key is an xxhash of the parent's key and the node's tokens. A block has at most 512 MiB,
// and a short last one is replaced when its conversation grows. A snapshot is streamed, so it may
// be of any size.
//
// history.db has servings (sealed JSON by id) and notes (sealed values by OWNER/NAME; before a tenant's
// come one byte for its kind and an xxhash of the tenant in 16 hex digits). The notes include
// one for each conversation, in at most a quarter of the file, and what the eviction policy has
// learnt. Each file in pins/ is one pin as sealed JSON: its name, and its chains' namespaces and tokens.
//
// # The shared tier
//
//	PREFIX/v1/TIME-TENANT-RANDOM.pack   up to 64 MiB of payloads, end to end
//	PREFIX/v1/TIME-TENANT-RANDOM.index  JSON and its xxhash: node records with offsets, prefix
//	                                    records, prefill rates, model names
//
// TIME is the upload's Unix nanoseconds and TENANT the start of a SHA-256 of the tenant's name, both
// in hex. Objects never change, so stores need no locks. Objects with other names are left alone.
//
// # Exports
//
// internal/archive describes the file of `cache export`.
//
// # Changing a format
//
// testdata/formatN.zip is a small store of each format, and a test opens each one whole. After raising
// the number, write the new one with `go test ./cache -run ReleasedFormat -write-fixture`.
// packs-vN.zip and `-run ReleasedPackFormat` are the same for the shared tier.
