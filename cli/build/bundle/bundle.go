// Package bundle turns local files into the tars that a server is sent.
//
// A bundle is read twice and never held: once for its hash, and again if the
// server lacks it. The hash covers names, modes, owners and contents, and not
// times, so a fresh checkout finds its uploads and its cached steps.
package bundle

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
)

// Bundle is the files of one step.
type Bundle struct {
	Hash string
	Size int64 // of the files' contents
	// Source is what to copy out of the tar: the name of a lone file, or ".".
	Source string
	// HasOwners is whether anything in it belongs to another than root.
	HasOwners bool

	parts []part
}

// A visitor takes an entry of a tar, and its content.
type visitor func(*tar.Header, io.Reader) error

// A part visits the entries that one source stands for, always in one order.
type part func(visitor) error

func newBundle(ctx context.Context, source string, parts []part) (b *Bundle, err error) {
	b = &Bundle{Source: source, parts: parts}
	empty := true
	b.Hash, err = b.read(ctx, func(h *tar.Header, content io.Reader) error {
		empty = false
		b.Size += h.Size
		b.HasOwners = b.HasOwners || h.Uid != 0 || h.Gid != 0
		_, err := io.Copy(io.Discard, content)
		return err
	})
	if empty || err != nil {
		return nil, err
	}
	return b, nil
}

// read visits every entry and returns the hash of what visit read.
func (b *Bundle) read(ctx context.Context, visit visitor) (string, error) {
	sum := sha256.New()
	for _, part := range b.parts {
		err := part(func(h *tar.Header, content io.Reader) error {
			fmt.Fprintf(sum, "%q %d %o %d:%d %q %d,%d %q %d\n",
				h.Name, h.Typeflag, h.Mode, h.Uid, h.Gid, h.Linkname, h.Devmajor, h.Devminor, h.PAXRecords, h.Size)
			if err := visit(h, io.TeeReader(interruptible{ctx, content}, sum)); err != nil {
				return fmt.Errorf("%s: %w", h.Name, err)
			}
			return ctx.Err()
		})
		if err != nil {
			return "", err
		}
	}
	return hex.EncodeToString(sum.Sum(nil)), nil
}

// ErrChanged means that files are no longer what was hashed.
var ErrChanged = errors.New("the files changed while they were read")

// WriteTar writes the bundle to w, and its files' contents to progress too. After
// an error, what was written must not be stored under the hash.
func (b *Bundle) WriteTar(ctx context.Context, w, progress io.Writer) error {
	out, buffer := tar.NewWriter(w), make([]byte, 64<<10)
	hash, err := b.read(ctx, func(h *tar.Header, content io.Reader) error {
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		n, err := io.CopyBuffer(io.MultiWriter(out, progress), content, buffer)
		if errors.Is(err, tar.ErrWriteTooLong) || err == nil && n != h.Size {
			return ErrChanged
		}
		return err
	})
	if err != nil {
		return err
	}
	if hash != b.Hash {
		return ErrChanged
	}
	return out.Close()
}

// interruptible lets Ctrl-C end the reading of a large file.
type interruptible struct {
	ctx context.Context
	r   io.Reader
}

func (i interruptible) Read(p []byte) (int, error) {
	if err := i.ctx.Err(); err != nil {
		return 0, err
	}
	return i.r.Read(p)
}
