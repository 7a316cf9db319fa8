package gateway

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http/httputil"
	"net/url"

	"github.com/valyala/fasthttp"

	"agentenv/cluster/directory"
	"agentenv/cluster/link"
)

// uploadLink adds the node to an upload's URL, whose request will have no key to tell its team by.
func (g *Gateway) uploadLink(c *call) error {
	crew, err := g.crew(c)
	if err != nil {
		return err
	}
	node, err := g.sendToFirst(c, crew)
	if err != nil || c.status() != fasthttp.StatusCreated {
		return err
	}
	var reply map[string]any
	if err := json.Unmarshal(c.Response.Body(), &reply); err != nil {
		return fmt.Errorf("node %s gave no upload's URL: %w", node.ID, err)
	}
	text, _ := reply["url"].(string)
	u, err := url.Parse(text)
	if err != nil {
		return fail(fasthttp.StatusBadRequest, "the Host header makes no URL")
	}
	if u.Scheme = "http"; c.IsTLS() || string(c.Request.Header.Peek("X-Forwarded-Proto")) == "https" {
		u.Scheme = "https"
	}
	u.RawQuery += "&" + paramNode + "=" + node.ID
	reply["url"] = u.String()
	link.Reply(c.RequestCtx, fasthttp.StatusCreated, reply)
	return nil
}

func (g *Gateway) upload(c *call) error {
	nodes, err := g.uploadNodes(c)
	for _, node := range nodes {
		if err = g.stream(c, node.Peer); !errors.Is(err, link.ErrNotSent) && !errors.Is(err, link.ErrNoReply) {
			return err
		}
		g.noteFailure(err)
		var again bool
		if again, err = c.explain(node.Peer, err); !again {
			break
		}
	}
	return err
}

func (g *Gateway) uploadNodes(c *call) ([]directory.Node, error) {
	if len(c.Request.Header.Peek(headerKey)) > 0 || !c.QueryArgs().Has("signature") {
		return g.crew(c)
	}
	if node, ok := g.livingNode(c.query(paramNode)); ok { // which checks the signature
		return []directory.Node{node}, nil
	}
	return nil, fail(fasthttp.StatusUnauthorized, "the URL is for no node of this cluster; ask for another")
}

// stream passes on a body of any size as it comes. None of it is read until the node has agreed to
// take it, and the node may answer before its end. An error of the link's leaves the reply unset.
func (g *Gateway) stream(c *call, to link.Peer) error {
	l := g.cfg.Links.To(to)
	conn, err := l.Get(c.ctx)
	if err != nil {
		return err
	}
	defer conn.Close() // which is all that tells the node of a body that broke off
	defer l.Watch(func(error) { conn.Close() })()
	defer context.AfterFunc(g.life, func() { conn.Close() })()

	body, length := c.RequestBodyStream(), c.Request.Header.ContentLength()
	if body == nil {
		body, length = bytes.NewReader(c.PostBody()), len(c.PostBody())
	}
	head := &c.out.Header
	head.SetContentLength(length)
	head.Set(fasthttp.HeaderExpect, "100-continue")
	if len(head.Host()) == 0 {
		head.SetHost("cluster")
	}
	r := bufio.NewReader(conn)
	var status []byte
	if _, err = conn.Write(head.Header()); err == nil {
		status, err = r.Peek(len(invitation))
	}
	if err != nil {
		return fmt.Errorf("%w: %w", link.ErrNoReply, err)
	}
	invited := string(status) == invitation
	answered := make(chan error, 1)
	go func() {
		defer conn.Close() // so that no more is sent
		answered <- c.Response.Read(r)
	}()
	from := &clientBody{Reader: body}
	if invited {
		if sendBody(conn, from, length < 0); from.err != nil {
			conn.Close()
		}
	}
	switch err := <-answered; {
	case from.err != nil:
		return fail(fasthttp.StatusBadRequest, "the upload did not arrive whole: %v", from.err)
	case err != nil:
		return fmt.Errorf("%w: %w", link.ErrNoReply, err)
	}
	return nil
}

const invitation = "HTTP/1.1 100"

// sendBody reports nothing: a failure to write shows in the reply or its absence.
func sendBody(w io.Writer, body io.Reader, chunked bool) {
	buffer := make([]byte, 64<<10)
	if !chunked {
		_, _ = io.CopyBuffer(struct{ io.Writer }{w}, body, buffer)
		return
	}
	buffered := bufio.NewWriterSize(w, len(buffer))
	chunks := httputil.NewChunkedWriter(buffered)
	if _, err := io.CopyBuffer(chunks, body, buffer); err == nil {
		_ = chunks.Close()
		_, _ = buffered.WriteString("\r\n")
		_ = buffered.Flush()
	}
}

// clientBody keeps a failure to read, which is the client's.
type clientBody struct {
	io.Reader
	err error
}

func (b *clientBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if err != io.EOF { //nolint:errorlint // only a bare EOF is a clean end
		b.err = err
	}
	return n, err
}
