// Joins two TCP connections of the node, one to a client and one to a guest.
//
// aenv_steer_in turns a segment from either peer into the one that the node's
// socket would have sent to the other. aenv_steer_out silences those sockets,
// and brings up to date the few segments that they are asked to send.
//
// The cut is the moment at which both sockets had nothing left to pass on.
// Positions count sequence numbers from there.

#include "segment.h"

#define MAX_FLOWS 16384
#define MAX_WINDOW (1 << 30)

#define READ(x) (*(volatile typeof(x) *)&(x))

enum state {
	IDLE, // nothing is touched
	WATCHED, // the sockets relay, and the programs note what they see
	PINCHED, // and the peers are told that the sockets' windows are shut
	MUTED, // the sockets can acknowledge nothing
	STEERED,
	FINISHED, // steered, and each peer has had all of the other's stream
	BROKEN, // a peer or a socket has sent a reset
};

enum side { CLIENT, GUEST };

struct tuple {
	__u32 ifindex;
	__be32 peer_addr, node_addr;
	__be16 peer_port, node_port;
};

// A peer, and the node's socket to it.
struct end {
	struct tuple tuple;

	// Set by the node before the flow is steered.
	__u32 recv_next, send_next; // the socket's sequence numbers at the cut
	__u32 clock_shift; // from the peer's timestamps to those of the other socket
	__u8 peer_scale, node_scale;
	__u8 sealed; // no data from this peer may pass

	__u8 odd; // the peer has sent options that cannot be translated
	__u32 heard, spoke; // whether the programs have seen the peer, and the socket
	__u32 probing; // the socket's next probe asks whether the peer is there
	__u32 window, clock; // the peer's latest, in bytes and as it sent it
	__u8 macs[2 * ETH_ALEN]; // of a frame for the peer

	// In the peer's stream: how far it has sent, how far the other has acknowledged, and its end.
	__u64 sent, acked, fin;
};

struct flow {
	struct end ends[2];
	enum state state;
};

struct place {
	__u32 flow;
	enum side side;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 2 * MAX_FLOWS);
	__type(key, struct tuple);
	__type(value, struct place);
} aenv_tuples SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, MAX_FLOWS);
	__type(key, __u32);
	__type(value, struct flow);
} aenv_streams SEC(".maps");

// Bytes that have been acknowledged, by the side that sent them.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 2);
	__type(key, __u32);
	__type(value, __u64);
} aenv_steered SEC(".maps");

// The flows that have finished or broken.
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 16 * MAX_FLOWS);
} aenv_endings SEC(".maps");

// A flow as one of its connections sees it.
struct view {
	struct tuple tuple;
	struct place place;
	struct flow *flow;
	struct end *own, *other;
};

static __always_inline bool find(struct view *v)
{
	struct place *place = bpf_map_lookup_elem(&aenv_tuples, &v->tuple);

	if (!place)
		return false;
	v->place = *place;
	v->flow = bpf_map_lookup_elem(&aenv_streams, &v->place.flow);
	if (!v->flow)
		return false;
	v->own = &v->flow->ends[v->place.side == GUEST];
	v->other = &v->flow->ends[v->place.side != GUEST];
	return true;
}

static __always_inline bool is_steered(enum state state)
{
	return state == STEERED || state == FINISHED;
}

// Whether all that has been read was this connection's. The node may have given the flow to another meanwhile.
static __always_inline bool still_steered(const struct view *v)
{
	const struct tuple *now = &v->own->tuple, *then = &v->tuple;

	barrier();
	return is_steered(READ(v->flow->state)) && READ(now->ifindex) == then->ifindex &&
	       READ(now->peer_addr) == then->peer_addr && READ(now->node_addr) == then->node_addr &&
	       READ(now->peer_port) == then->peer_port && READ(now->node_port) == then->node_port;
}

static __always_inline void end_as(const struct view *v, enum state state)
{
	__u32 flow = v->place.flow;

	if (__sync_val_compare_and_swap((__u32 *)&v->flow->state, STEERED, state) == STEERED)
		bpf_ringbuf_output(&aenv_endings, &flow, sizeof(flow), 0);
}

// Raises a position, and returns by how much. Segments may pass on several CPUs at once.
static __always_inline __u64 advance(__u64 *position, __s64 to)
{
	for (int i = 0; i < 4; i++) {
		__s64 was = READ(*position);

		if (to <= was)
			break;
		if (__sync_val_compare_and_swap(position, was, to) == was)
			return to - was;
	}
	return 0;
}

// The position of a sequence number of e's stream, which is first at the cut.
static __always_inline __s64 position(const struct end *e, __be32 number, __u32 first)
{
	__u64 acked = READ(e->acked);

	return acked + (__s32)(bpf_ntohl(number) - first - (__u32)acked);
}

static __always_inline bool is_delivered(const struct end *e)
{
	return READ(e->fin) && READ(e->acked) == READ(e->fin);
}

static __always_inline __be16 scaled(__u32 window, const struct end *to)
{
	window >>= to->node_scale;
	return bpf_htons(window > 0xffff ? 0xffff : window);
}

static __always_inline __u32 window_of(const struct segment *s, const struct end *from)
{
	return (__u32)bpf_ntohs(s->tcp.window) << from->peer_scale;
}

static __always_inline void note(struct end *own, const struct segment *s)
{
	own->window = window_of(s, own);
	if (has_timestamps(s))
		own->clock = bpf_ntohl(s->options[1]);
	own->heard = true;
}

static __always_inline void watch(struct __sk_buff *skb, struct end *own, const struct segment *s)
{
	if (!s->tcp.ack || s->tcp.rst || s->tcp.syn)
		return;
	if (!knows_options(s) || bpf_skb_load_bytes(skb, ETH_ALEN, own->macs, ETH_ALEN) ||
	    bpf_skb_load_bytes(skb, 0, own->macs + ETH_ALEN, ETH_ALEN))
		own->odd = true;
	note(own, s);
}

// Follows both streams, and returns false for a segment that only answers the node's probe.
static __always_inline bool follow(const struct view *v, const struct segment *s, int size)
{
	struct end *own = v->own, *other = v->other;
	__s64 begin = position(own, s->tcp.seq, own->recv_next), end = begin + size + s->tcp.fin;
	__s64 ack = position(other, s->tcp.ack_seq, own->send_next);

	if (s->tcp.rst) { // the other peer judges it for itself
		if (begin == READ(own->sent) || begin == READ(own->acked))
			end_as(v, BROKEN);
		return true;
	}
	if (!s->tcp.ack || ack > (__s64)READ(other->sent) || end > (__s64)READ(own->acked) + MAX_WINDOW)
		return true;
	if (end > begin)
		advance(&own->sent, end);
	if (s->tcp.fin && end > 0)
		own->fin = end;

	bool same_window = own->window == window_of(s, own);
	__u64 fresh = advance(&other->acked, ack);

	note(own, s);
	if (fresh) {
		__u32 sender = v->place.side != GUEST;
		__u64 *steered = bpf_map_lookup_elem(&aenv_steered, &sender);

		if (steered)
			__sync_fetch_and_add(steered, fresh - (ack == READ(other->fin)));
		if (is_delivered(own) && is_delivered(other))
			end_as(v, FINISHED);
	}
	if (!READ(own->probing))
		return true;
	own->probing = false;
	return fresh || end > begin || !same_window; // or it would wake an idle guest
}

static __always_inline void translate(const struct view *v, struct segment *s)
{
	const struct end *own = v->own, *other = v->other;
	__u32 ack_shift = other->recv_next - own->send_next;

	s->ip.saddr = other->tuple.node_addr;
	s->ip.daddr = other->tuple.peer_addr;
	s->ip.tos = 0;
	s->ip.ttl = 64;
	s->ip.frag_off = 0; // a router's word that the path has narrowed would not reach the sender
	s->tcp.source = other->tuple.node_port;
	s->tcp.dest = other->tuple.peer_port;
	s->tcp.seq = plus(s->tcp.seq, other->send_next - own->recv_next);
	if (s->tcp.ack)
		s->tcp.ack_seq = plus(s->tcp.ack_seq, ack_shift);
	s->tcp.window = scaled(window_of(s, own), other);
	if (has_timestamps(s)) {
		s->options[1] = plus(s->options[1], own->clock_shift);
		s->options[2] = plus(s->options[2], -other->clock_shift);
		shift_sack(s, TIMESTAMP_WORDS, true, ack_shift);
	} else {
		shift_sack(s, 0, true, ack_shift);
	}
}

SEC("tcx/ingress")
int aenv_steer_in(struct __sk_buff *skb)
{
	struct segment from = {}, to;
	struct view v = {};

	if (!parse(skb, &from))
		return TCX_NEXT;
	v.tuple = (struct tuple){ skb->ifindex, from.ip.saddr, from.ip.daddr, from.tcp.source, from.tcp.dest };
	if (!find(&v))
		return TCX_NEXT;

	enum state state = READ(v.flow->state);
	int size = payload(skb, &from);

	barrier();
	if (state == IDLE || state == BROKEN || size < 0 || !parse_options(skb, &from))
		return TCX_NEXT;
	if (!is_steered(state)) {
		watch(skb, v.own, &from);
		return TCX_NEXT;
	}
	if (from.tcp.syn || (size && v.own->sealed))
		return TCX_DROP;

	__u32 out = v.other->tuple.ifindex;

	to = from;
	translate(&v, &to);
	if (!still_steered(&v) || !follow(&v, &from, size) || !store(skb, &from, &to))
		return TCX_DROP;
	if (v.place.side == GUEST)
		return bpf_redirect_neigh(out, NULL, 0, 0);
	// Before Linux 6.18, redirect_neigh leaks the route that a packet from loopback has.
	return bpf_skb_store_bytes(skb, 0, v.other->macs, sizeof(v.other->macs), 0) ? TCX_DROP : bpf_redirect(out, 0);
}

// Makes a segment of the socket say what the other peer would, at a position in that peer's stream.
static __always_inline void speak_for(const struct view *v, struct segment *s, __u64 at)
{
	const struct end *own = v->own, *other = v->other;

	s->tcp.seq = bpf_htonl(own->send_next + at);
	s->tcp.ack_seq = bpf_htonl(own->recv_next + READ(own->acked));
	s->tcp.window = scaled(other->window, own);
	if (has_timestamps(s)) {
		s->options[1] = bpf_htonl(other->clock + other->clock_shift);
		s->options[2] = bpf_htonl(own->clock);
		shift_sack(s, TIMESTAMP_WORDS, false, 0);
	} else {
		shift_sack(s, 0, false, 0);
	}
}

SEC("tcx/egress")
int aenv_steer_out(struct __sk_buff *skb)
{
	struct segment from = {}, to;
	struct view v = {};

	if (skb->ingress_ifindex || !parse(skb, &from)) // what has been steered came in by a link
		return TCX_NEXT;
	v.tuple = (struct tuple){ skb->ifindex, from.ip.daddr, from.ip.saddr, from.tcp.dest, from.tcp.source };
	if (!find(&v) || !parse_options(skb, &from))
		return TCX_NEXT;

	enum state state = READ(v.flow->state);
	__u32 seq = bpf_ntohl(from.tcp.seq);

	barrier();
	if (from.tcp.syn && state >= PINCHED) { // a new connection, and the flow is that of a server that has died
		v.flow->state = IDLE;
		return TCX_NEXT;
	}
	to = from;
	switch (state) {
	case IDLE:
		return TCX_NEXT;
	case WATCHED:
		v.own->spoke = true;
		return TCX_NEXT;
	case PINCHED:
		to.tcp.window = 0;
		break;
	case MUTED:
		return from.tcp.rst ? TCX_NEXT : TCX_DROP;
	case FINISHED:
		return TCX_DROP;
	default:
		if (from.tcp.rst) {
			end_as(&v, BROKEN);
			if (seq != v.own->send_next) // the kernel's own, which answers a segment
				return TCX_NEXT;
			speak_for(&v, &to, READ(v.other->sent));
		} else if (seq == v.own->send_next - 1 && !payload(skb, &from) && !from.tcp.fin) {
			// A probe. One from before the window is answered, and one from within it updates it.
			speak_for(&v, &to, READ(v.own->probing) ? READ(v.other->acked) - 1 : READ(v.other->sent));
		} else {
			return TCX_DROP;
		}
	}
	return store(skb, &from, &to) ? TCX_NEXT : TCX_DROP;
}

char program_license[] SEC("license") = "Dual MIT/GPL";
