package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"sync"
	"sync/atomic"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/opencontainers/go-digest"
)

const (
	tarBlock = 512
	// pushChunk is how much of a layer is fetched at a time.
	pushChunk = 4 << 20
	// maxWrapped bounds the digests that are remembered.
	maxWrapped = 4096
)

// LayerFile is an overlaybd layer to push.
type LayerFile struct {
	Name   string // for errors
	SHA256 string // in hex
	Size   int64
	Fetch  func(ctx context.Context, p []byte, off int64) error
	// Repository is set if the file is a blob there. It then goes as it is, and otherwise in a tar.
	Repository string
}

// wrapped has the digests of tars by those of the files in them, so that a base
// which the registry has is not read through for each image on it.
var wrapped = struct {
	sync.Mutex
	digests map[string]digest.Digest
}{digests: map[string]digest.Digest{}}

// outgoing is a LayerFile as the blob that a registry gets.
type outgoing struct {
	ctx            context.Context
	file           LayerFile
	header, footer []byte
	digest         digest.Digest
	size           int64

	opened  atomic.Bool
	failure atomic.Pointer[error] // to read the file
}

func newOutgoing(ctx context.Context, file LayerFile) (o *outgoing, err error) {
	o = &outgoing{ctx: ctx, file: file, digest: digest.NewDigestFromEncoded(digest.SHA256, file.SHA256), size: file.Size}
	if file.Repository != "" {
		return o, nil
	}
	if o.header, o.footer, err = tarAround(file.Size); err != nil {
		return nil, err
	}
	o.size += int64(len(o.header) + len(o.footer))
	wrapped.Lock()
	o.digest = wrapped.digests[file.SHA256]
	wrapped.Unlock()
	if o.digest != "" {
		return o, nil
	}
	if o.digest, err = digest.FromReader(o.reader()); err != nil {
		return nil, err
	}
	wrapped.Lock()
	defer wrapped.Unlock()
	if len(wrapped.digests) >= maxWrapped {
		clear(wrapped.digests)
	}
	wrapped.digests[file.SHA256] = o.digest
	return o, nil
}

// tarAround makes a file the only member of a tar. overlaybd finds it after one
// block of header, or after three if its size takes a PAX record.
func tarAround(size int64) (header, footer []byte, _ error) {
	var b bytes.Buffer
	err := tar.NewWriter(&b).WriteHeader(&tar.Header{Name: "overlaybd.commit", Typeflag: tar.TypeReg, Mode: 0o444, Size: size})
	return b.Bytes(), make([]byte, -size&(tarBlock-1)+2*tarBlock), err
}

func (o *outgoing) reader() io.Reader {
	file := bufio.NewReaderSize(&checkedFile{outgoing: o, sum: sha256.New()}, int(min(o.file.Size, pushChunk)))
	// Hiding WriteTo keeps each fetch the size of the buffer.
	return io.MultiReader(bytes.NewReader(o.header), struct{ io.Reader }{file}, bytes.NewReader(o.footer))
}

func (o *outgoing) Compressed() (io.ReadCloser, error) {
	o.opened.Store(true)
	return io.NopCloser(o.reader()), nil
}

func (o *outgoing) Uncompressed() (io.ReadCloser, error) { return o.Compressed() }
func (o *outgoing) Digest() (v1.Hash, error)             { return v1.NewHash(o.digest.String()) }
func (o *outgoing) DiffID() (v1.Hash, error)             { return o.Digest() }
func (o *outgoing) Size() (int64, error)                 { return o.size, nil }
func (o *outgoing) MediaType() (types.MediaType, error)  { return types.OCIUncompressedLayer, nil }

// checkedFile gives a file's last bytes only if all were right.
type checkedFile struct {
	*outgoing
	sum  hash.Hash
	done int64
}

func (c *checkedFile) Read(p []byte) (int, error) {
	if c.done == c.file.Size {
		return 0, io.EOF
	}
	p = p[:min(int64(len(p)), c.file.Size-c.done)]
	err := c.file.Fetch(c.ctx, p, c.done)
	if err == nil {
		c.sum.Write(p)
		if c.done += int64(len(p)); c.done == c.file.Size && hex.EncodeToString(c.sum.Sum(nil)) != c.file.SHA256 {
			err = fmt.Errorf("layer %s is damaged: its checksum is wrong", c.file.Name)
		}
	}
	if err != nil {
		c.failure.CompareAndSwap(nil, &err)
		return 0, err
	}
	return len(p), nil
}
