// Reading and rewriting IPv4 packets. Nothing here knows about sandboxes.
//
// Headers are copied to the stack and written back through helpers, which cope
// with paged and cloned buffers and know whether a checksum is still partial.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define IP_DONT_FRAGMENT 0x4000
#define IP_FRAGMENT_OFFSET 0x1fff

#define ICMP_UNREACHABLE 3
#define ICMP_TIME_EXCEEDED 11
#define ICMP_PARAMETER_PROBLEM 12
#define ICMP_HLEN 8

// Offsets in a frame. They are fixed because IP options are refused.
#define IP_AT ETH_HLEN
#define TRANSPORT_AT (IP_AT + sizeof(struct iphdr))
#define ICMP_CHECK_AT (TRANSPORT_AT + 2)
#define QUOTE_AT (TRANSPORT_AT + ICMP_HLEN)

// An ICMP error quotes at least this much of a transport header.
#define QUOTED_HLEN 8

// A packet, or the start of one that an ICMP error quotes.
struct packet {
	struct iphdr ip;
	// Zero in all but the first fragment.
	union {
		struct tcphdr tcp;
		__be16 ports[2]; // TCP and UDP, by enum end
		__u8 icmp_type;
	};
	__u32 at; // offset of the IP header
	__u32 check_at; // offset of the TCP or UDP checksum; 0 if it is not here
	bool has_ports;
};

enum end { SOURCE, DESTINATION };

static __always_inline bool is_quote(const struct packet *p)
{
	return p->at == QUOTE_AT;
}

static __always_inline __be32 address(const struct packet *p, enum end end)
{
	return end == SOURCE ? p->ip.saddr : p->ip.daddr;
}

static __always_inline bool is_tcp(const struct packet *p)
{
	return p->has_ports && p->ip.protocol == IPPROTO_TCP;
}

static __always_inline bool is_icmp_error(const struct packet *p)
{
	return p->ip.protocol == IPPROTO_ICMP &&
	       (p->icmp_type == ICMP_UNREACHABLE || p->icmp_type == ICMP_TIME_EXCEEDED ||
		p->icmp_type == ICMP_PARAMETER_PROBLEM);
}

// Reads the headers at offset at, of a packet whose bytes stop at limit.
static __always_inline bool parse_at(struct __sk_buff *skb, struct packet *p, __u32 at, __u32 limit)
{
	__u32 transport = at + sizeof(p->ip);

	p->at = at;
	if (bpf_skb_load_bytes(skb, at, &p->ip, sizeof(p->ip)) || p->ip.version != 4 || p->ip.ihl != 5)
		return false;
	if (!is_quote(p)) {
		if (at + bpf_ntohs(p->ip.tot_len) > limit)
			return false;
		limit = at + bpf_ntohs(p->ip.tot_len); // the rest is padding
	}
	if (limit < transport)
		return false;

	__u16 fragment = bpf_ntohs(p->ip.frag_off) & IP_FRAGMENT_OFFSET;
	if (fragment) // A later fragment may not overwrite the TCP flags.
		return p->ip.protocol != IPPROTO_TCP || fragment * 8 >= sizeof(p->tcp);

	switch (p->ip.protocol) {
	case IPPROTO_TCP:
		p->has_ports = true;
		p->check_at = transport + offsetof(struct tcphdr, check);
		if (!is_quote(p))
			return limit >= transport + sizeof(p->tcp) &&
			       !bpf_skb_load_bytes(skb, transport, &p->tcp, sizeof(p->tcp));
		if (limit < p->check_at + sizeof(__sum16))
			p->check_at = 0;
		break;
	case IPPROTO_UDP:
		p->has_ports = true;
		p->check_at = transport + offsetof(struct udphdr, check);
		break;
	case IPPROTO_ICMP:
		break;
	default:
		return true;
	}
	return limit >= transport + QUOTED_HLEN && !bpf_skb_load_bytes(skb, transport, &p->tcp, QUOTED_HLEN);
}

// Reads a frame's headers into p, which is zero. It refuses all but well-formed IPv4.
static __always_inline bool parse(struct __sk_buff *skb, struct packet *p)
{
	return skb->protocol == bpf_htons(ETH_P_IP) && !skb->vlan_present && parse_at(skb, p, IP_AT, skb->len);
}

// Reads the headers that an ICMP error quotes into quote, which is zero.
static __always_inline bool parse_quote(struct __sk_buff *skb, const struct packet *error, struct packet *quote)
{
	return parse_at(skb, quote, QUOTE_AT, IP_AT + bpf_ntohs(error->ip.tot_len));
}

// Updates the TCP or UDP checksum for a field of size bytes that changed.
static __always_inline bool fix_transport(struct __sk_buff *skb, const struct packet *p, __u32 from, __u32 to,
					  __u64 size, __u64 flags)
{
	bool udp = p->ip.protocol == IPPROTO_UDP; // where 0 means "no checksum"
	__sum16 before, after;

	if (!p->check_at)
		return true;
	if (!is_quote(p))
		return !bpf_l4_csum_replace(skb, p->check_at, from, to,
					    size | flags | (udp ? BPF_F_MARK_MANGLED_0 : 0));

	// A quoted checksum is plain data, which the ICMP checksum covers in turn.
	if (bpf_skb_load_bytes(skb, p->check_at, &before, sizeof(before)))
		return false;
	if (udp && !before)
		return true;
	return !bpf_l3_csum_replace(skb, p->check_at, from, to, size) &&
	       !bpf_skb_load_bytes(skb, p->check_at, &after, sizeof(after)) &&
	       !bpf_l4_csum_replace(skb, ICMP_CHECK_AT, before, after, sizeof(after));
}

// In a quote, the changes to the address and to its IP checksum cancel out in
// the ICMP checksum.
static __always_inline bool set_address(struct __sk_buff *skb, const struct packet *p, enum end end, __be32 to)
{
	__be32 from = address(p, end);

	return !bpf_skb_store_bytes(skb, p->at + offsetof(struct iphdr, saddr) + end * sizeof(to), &to, sizeof(to), 0) &&
	       !bpf_l3_csum_replace(skb, p->at + offsetof(struct iphdr, check), from, to, sizeof(to)) &&
	       fix_transport(skb, p, from, to, sizeof(to), BPF_F_PSEUDO_HDR);
}

static __always_inline bool set_port(struct __sk_buff *skb, const struct packet *p, enum end end, __be16 to)
{
	__be16 from = p->ports[end];

	return !bpf_skb_store_bytes(skb, p->at + sizeof(p->ip) + end * sizeof(to), &to, sizeof(to), 0) &&
	       fix_transport(skb, p, from, to, sizeof(to), 0) &&
	       (!is_quote(p) || !bpf_l4_csum_replace(skb, ICMP_CHECK_AT, from, to, sizeof(to)));
}

static __always_inline bool swap_macs(struct __sk_buff *skb)
{
	__u8 macs[2][ETH_ALEN];

	return !bpf_skb_load_bytes(skb, 0, macs, sizeof(macs)) &&
	       !bpf_skb_store_bytes(skb, 0, macs[1], ETH_ALEN, 0) &&
	       !bpf_skb_store_bytes(skb, ETH_ALEN, macs[0], ETH_ALEN, 0);
}

// The headers of a TCP reset, with checksums of zero.
struct reset {
	struct iphdr ip;
	struct tcphdr tcp;
};

static __always_inline struct reset new_reset(__be32 from, __be16 from_port, __be32 to, __be16 to_port)
{
	return (struct reset){
		.ip = { .version = 4, .ihl = 5, .tot_len = bpf_htons(sizeof(struct reset)),
			.frag_off = bpf_htons(IP_DONT_FRAGMENT), .ttl = 64, .protocol = IPPROTO_TCP,
			.saddr = from, .daddr = to },
		.tcp = { .source = from_port, .dest = to_port, .doff = 5, .rst = 1 },
	};
}

// Puts a reset in place of a TCP segment.
static __always_inline bool store_reset(struct __sk_buff *skb, struct reset *reset)
{
	__be32 pseudo[] = { reset->ip.saddr, reset->ip.daddr, bpf_htonl(IPPROTO_TCP << 16 | sizeof(reset->tcp)) };
	__u32 check_at = TRANSPORT_AT + offsetof(struct tcphdr, check);

	// The checksums start at zero and the helpers add each part, so the result
	// is right whether or not the sender left its checksum to the device.
	__u32 ip_sum = bpf_csum_diff(NULL, 0, (__be32 *)&reset->ip, sizeof(reset->ip), 0);
	__u32 tcp_sum = bpf_csum_diff(NULL, 0, (__be32 *)&reset->tcp, sizeof(reset->tcp), 0);
	__u32 pseudo_sum = bpf_csum_diff(NULL, 0, pseudo, sizeof(pseudo), 0);

	return !bpf_skb_change_tail(skb, IP_AT + sizeof(*reset), 0) &&
	       !bpf_skb_store_bytes(skb, IP_AT, reset, sizeof(*reset), 0) &&
	       !bpf_l3_csum_replace(skb, IP_AT + offsetof(struct iphdr, check), 0, ip_sum, 0) &&
	       !bpf_l4_csum_replace(skb, check_at, 0, pseudo_sum, BPF_F_PSEUDO_HDR) &&
	       !bpf_l4_csum_replace(skb, check_at, 0, tcp_sum, 0);
}

// Replaces a TCP segment with the reset that a closed port would answer.
static __always_inline bool turn_into_reset(struct __sk_buff *skb, const struct packet *p)
{
	struct reset reset = new_reset(p->ip.daddr, p->tcp.dest, p->ip.saddr, p->tcp.source);

	if (p->tcp.ack) {
		reset.tcp.seq = p->tcp.ack_seq;
	} else {
		__u32 data = bpf_ntohs(p->ip.tot_len) - sizeof(p->ip) - p->tcp.doff * 4;

		reset.tcp.ack = 1;
		reset.tcp.ack_seq = bpf_htonl(bpf_ntohl(p->tcp.seq) + data + p->tcp.syn + p->tcp.fin);
	}
	return store_reset(skb, &reset) && swap_macs(skb);
}

// Sends a reset out of a link, where a TCP segment was going and with the addresses given. It overwrites the segment.
static __always_inline void send_reset_on(struct __sk_buff *skb, const struct packet *p, __be32 from, __be32 to,
					  __u32 link)
{
	struct reset reset = new_reset(from, p->tcp.source, to, p->tcp.dest);

	reset.tcp.seq = p->tcp.seq;
	if (store_reset(skb, &reset))
		bpf_clone_redirect(skb, link, 0);
}
