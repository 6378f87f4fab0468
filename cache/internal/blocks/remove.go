package blocks

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"rekindle/cache/internal/boltfile"
	"rekindle/internal/portable"
)

const deletionsPerCommit = 2048

// Delete removes nodes in the order given, which must put children before their parents.
func (w Writer) Delete(keys []uint64) error {
	return w.deleteEach(keys, deleteNode, func(tx boltfile.Tx, key uint64) (uint64, error) {
		n, err := getNode(tx.Tree(bucketNodes), key)
		if n == nil {
			return 0, err
		}
		return n.Payload, nil
	})
}

// DeleteStaged removes payloads whose node will never be committed.
func (w Writer) DeleteStaged(payloads []uint64) error {
	// A commit that reported a failure may have stored the node after all.
	isStaged := func(tx boltfile.Tx, payload uint64) bool {
		found, _ := tx.Bucket(bucketStaged).Cursor().Seek(boltfile.Key(payload))
		return bytes.Equal(found, boltfile.Key(payload))
	}
	return w.deleteEach(payloads, func(tx boltfile.Tx, payload uint64) error {
		if !isStaged(tx, payload) {
			return nil
		}
		_, err := deletePieces(tx, payload)
		return errors.Join(err, tx.Bucket(bucketStaged).Delete(boltfile.Key(payload)))
	}, func(tx boltfile.Tx, payload uint64) (uint64, error) {
		if !isStaged(tx, payload) {
			return 0, nil
		}
		return payload, nil
	})
}

// deleteEach commits the removals. payloadOf gives the id of the payload that a removal frees, or 0.
func (w Writer) deleteEach(ids []uint64, remove func(boltfile.Tx, uint64) error, payloadOf func(boltfile.Tx, uint64) (uint64, error)) error {
	for chunk := range slices.Chunk(ids, deletionsPerCommit) {
		commit := func(tx boltfile.Tx) (err error) {
			for i := 0; i < len(chunk) && err == nil; i++ {
				err = remove(tx, chunk[i])
			}
			return err
		}
		err := w.file.Update(commit)
		if portable.IsDiskFull(err) { // a commit needs new pages before it frees any
			if err = w.hollow(chunk, payloadOf); err == nil {
				err = w.file.Update(commit)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// hollow gives the room of payloads and of free pages back to the disk, with no commit. A load of one of them then fails its checksum.
func (w Writer) hollow(ids []uint64, payloadOf func(boltfile.Tx, uint64) (uint64, error)) error {
	err := w.store.File.View(func(tx boltfile.Tx) error {
		pieces := tx.Tree(bucketPieces)
		for _, id := range ids {
			payload, err := payloadOf(tx, id)
			if err != nil {
				return err
			}
			for piece := 0; tx.Hollow(pieces, pieceKey(payload, piece)); {
				piece++
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return w.file.Step(&boltfile.Sweep{}) // which also syncs
}

func deleteNode(tx boltfile.Tx, key uint64) error {
	n, err := getNode(tx.Bucket(bucketNodes), key)
	if n == nil {
		return err
	}
	if err := n.checkEdge(tx.Bucket(bucketEdges)); err != nil {
		return err // or its tokens would stay, in the damaged key
	}
	pieces, err := deletePieces(tx, n.Payload)
	if err == nil && pieces != len(n.Sums) { // the rest lie under a damaged key, where no purge would find them
		return fmt.Errorf("%w: a block has lost a piece", boltfile.ErrDamaged)
	}
	err = errors.Join(
		err,
		tx.Bucket(bucketEdges).Delete(n.edge()),
		tx.Bucket(bucketNodes).Delete(boltfile.Key(key)),
		tx.Bucket(bucketUsed).Delete(boltfile.Key(key)),
	)
	if err != nil || n.Parent != n.Space || hasChildren(tx, n.Space) {
		return err
	}
	return tx.Bucket(bucketSpaces).Delete(boltfile.Key(n.Space)) // that was the namespace's last chain
}

func deletePieces(tx boltfile.Tx, payload uint64) (deleted int, _ error) {
	for ; ; deleted++ {
		found, err := tx.DeleteBlob(tx.Bucket(bucketPieces), pieceKey(payload, deleted))
		if !found {
			return deleted, err
		}
	}
}

func hasChildren(tx boltfile.Tx, key uint64) bool {
	k, _ := tx.Bucket(bucketEdges).Cursor().Seek(boltfile.Key(key))
	return bytes.HasPrefix(k, boltfile.Key(key))
}
