package e2b

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
)

// List returns the items of every page of a route.
func List[T any](ctx context.Context, c *Client, path string, filters url.Values) (items []T, err error) {
	query := url.Values{}
	maps.Copy(query, filters)
	for seen := map[string]bool{}; ; {
		var page []T
		next, err := c.page(ctx, path+"?"+query.Encode(), &page)
		if err != nil {
			return nil, err
		}
		if items = append(items, page...); next == "" {
			return items, nil
		}
		if seen[next] {
			return nil, fmt.Errorf("the pages of %s go round in a circle", path)
		}
		seen[next] = true
		query.Set("nextToken", next)
	}
}

func (c *Client) page(ctx context.Context, path string, out any) (next string, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, c.URL+path, nil)
	if err != nil {
		return "", err
	}
	req.Header.Set("X-API-Key", c.Key)
	resp, err := do(c.HTTP, req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	c.notePartial(resp)
	return resp.Header.Get("X-Next-Token"), json.NewDecoder(resp.Body).Decode(out)
}
