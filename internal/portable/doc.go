// Package portable has the calls that Unix and Windows make differently. Each
// behaves as it does on Unix, where its documentation is.
package portable

import "errors"

// ErrLocked means that another holder has the directory's lock.
var ErrLocked = errors.New("the directory is locked")
