package blocks

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"rekindle/cache/internal/boltfile"
)

const deletionsPerCommit = 2048

// Delete removes nodes in the order given, which must put children before their parents.
func (w Writer) Delete(keys []uint64) error { return w.deleteEach(keys, deleteNode) }

// DeleteStaged removes payloads whose node will never be committed.
func (w Writer) DeleteStaged(payloads []uint64) error {
	return w.deleteEach(payloads, func(tx boltfile.Tx, payload uint64) error {
		key, staged := boltfile.Key(payload), tx.Bucket(bucketStaged)
		if found, _ := staged.Cursor().Seek(key); !bytes.Equal(found, key) {
			return nil // a commit that reported a failure has stored its node after all
		}
		return errors.Join(deletePieces(tx, payload), staged.Delete(key))
	})
}

// DeleteAllStaged removes what saves that never finished have left.
func (w Writer) DeleteAllStaged() error {
	var payloads []uint64
	err := w.store.File.View(func(tx boltfile.Tx) error {
		return tx.Bucket(bucketStaged).ForEach(func(k, _ []byte) error {
			payloads = append(payloads, binary.BigEndian.Uint64(k))
			return nil
		})
	})
	if err != nil {
		return err
	}
	return w.DeleteStaged(payloads)
}

func (w Writer) deleteEach(ids []uint64, remove func(boltfile.Tx, uint64) error) error {
	for chunk := range slices.Chunk(ids, deletionsPerCommit) {
		err := w.file.Update(func(tx boltfile.Tx) (err error) {
			for i := 0; i < len(chunk) && err == nil; i++ {
				err = remove(tx, chunk[i])
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Subtrees lists roots and all that follows them, children before parents.
func (w Writer) Subtrees(roots []uint64) (all []uint64, err error) {
	err = w.store.File.View(func(tx boltfile.Tx) error {
		edges := tx.Bucket(bucketEdges).Cursor()
		for _, root := range roots {
			keys, seen := []uint64{root}, map[uint64]bool{root: true}
			for i := 0; i < len(keys); i++ {
				parent := boltfile.Key(keys[i])
				for k, v := edges.Seek(parent); bytes.HasPrefix(k, parent); k, v = edges.Next() {
					if child := binary.BigEndian.Uint64(v); !seen[child] {
						keys, seen[child] = append(keys, child), true
					}
				}
			}
			slices.Reverse(keys)
			all = append(all, keys...)
		}
		return nil
	})
	return all, err
}

func deleteNode(tx boltfile.Tx, key uint64) error {
	n, err := getNode(tx.Bucket(bucketNodes), key)
	if n == nil {
		return err
	}
	err = errors.Join(
		tx.Bucket(bucketEdges).Delete(n.edge()),
		tx.Bucket(bucketNodes).Delete(boltfile.Key(key)),
		tx.Bucket(bucketUsed).Delete(boltfile.Key(key)),
		deletePieces(tx, n.Payload),
	)
	if err != nil || n.Parent != n.Space || hasChildren(tx, n.Space) {
		return err
	}
	return tx.Bucket(bucketSpaces).Delete(boltfile.Key(n.Space)) // that was the namespace's last chain
}

func deletePieces(tx boltfile.Tx, payload uint64) error {
	for i := 0; ; i++ {
		found, err := tx.DeleteBlob(tx.Bucket(bucketPieces), pieceKey(payload, i))
		if !found {
			return err
		}
	}
}

func hasChildren(tx boltfile.Tx, key uint64) bool {
	k, _ := tx.Bucket(bucketEdges).Cursor().Seek(boltfile.Key(key))
	return bytes.HasPrefix(k, boltfile.Key(key))
}
