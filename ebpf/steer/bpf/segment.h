// Reading and rewriting the headers of a TCP segment in IPv4.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/tcp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// The verdicts of tcx, which older headers lack.
#define TCX_NEXT -1
#define TCX_DROP 2

#define IP_FRAGMENTED 0x3fff

#define TCP_AT (ETH_HLEN + sizeof(struct iphdr))
#define OPTION_WORDS 10

// After the handshake, TCPs send timestamps and then SACK blocks, each behind two NOPs.
#define OPTION_NOPS 0x01010101
#define OPTION_TIMESTAMPS 0x0101080a
#define OPTION_SACK 0x01010500
#define TIMESTAMP_WORDS 3

struct segment {
	struct iphdr ip;
	struct tcphdr tcp;
	__be32 options[OPTION_WORDS]; // zero past their end
};

// Reads all but the options into s, which is zero. It refuses fragments and IP options.
static __always_inline bool parse(struct __sk_buff *skb, struct segment *s)
{
	return skb->protocol == bpf_htons(ETH_P_IP) && !skb->vlan_present &&
	       !bpf_skb_load_bytes(skb, ETH_HLEN, s, offsetof(struct segment, options)) && s->ip.version == 4 &&
	       s->ip.ihl == 5 && s->ip.protocol == IPPROTO_TCP && !(s->ip.frag_off & bpf_htons(IP_FRAGMENTED));
}

static __always_inline __u32 option_words(const struct segment *s)
{
	return s->tcp.doff - 5;
}

// The size of the payload, or less than zero if the headers are wrong.
static __always_inline int payload(const struct __sk_buff *skb, const struct segment *s)
{
	int total = bpf_ntohs(s->ip.tot_len) ?: skb->len - ETH_HLEN; // none is stated over 64 KiB

	return s->tcp.doff < 5 || ETH_HLEN + total > skb->len ? -1 : total - (int)sizeof(s->ip) - s->tcp.doff * 4;
}

static __always_inline bool parse_options(struct __sk_buff *skb, struct segment *s)
{
	__u64 size = option_words(s) * 4;

	barrier_var(size);
	if (size > sizeof(s->options))
		return false;
	return size < 4 || !bpf_skb_load_bytes(skb, TCP_AT + sizeof(s->tcp), s->options, size);
}

static __always_inline bool has_timestamps(const struct segment *s)
{
	return option_words(s) >= TIMESTAMP_WORDS && s->options[0] == bpf_htonl(OPTION_TIMESTAMPS);
}

// Whether the options from word at to their end are SACK blocks.
static __always_inline bool sack_at(const struct segment *s, const __u32 at)
{
	return option_words(s) > at && s->options[at] == bpf_htonl(OPTION_SACK | ((option_words(s) - at) * 4 - 2));
}

static __always_inline bool knows_options(const struct segment *s)
{
	if (has_timestamps(s))
		return option_words(s) == TIMESTAMP_WORDS || sack_at(s, TIMESTAMP_WORDS);
	return !option_words(s) || sack_at(s, 0);
}

static __always_inline __be32 plus(__be32 number, __u32 shift)
{
	return bpf_htonl(bpf_ntohl(number) + shift);
}

// Moves the SACK blocks that begin at word at, if they are to be kept. Whatever else is there becomes NOPs.
static __always_inline void shift_sack(struct segment *s, const __u32 at, bool keep, __u32 shift)
{
	keep = keep && sack_at(s, at);
#pragma unroll
	for (__u32 i = at; i < OPTION_WORDS; i++) {
		if (i >= option_words(s))
			break;
		if (!keep)
			s->options[i] = bpf_htonl(OPTION_NOPS);
		else if (i > at)
			s->options[i] = plus(s->options[i], shift);
	}
}

// Replaces the headers, which were from. The helpers know whether the checksum is still partial.
static __always_inline bool store(struct __sk_buff *skb, struct segment *from, struct segment *to)
{
	const __u32 tcp_check = TCP_AT + offsetof(struct tcphdr, check), tcp_size = sizeof(*to) - sizeof(to->ip);
	__u32 ip_diff = bpf_csum_diff((__be32 *)&from->ip, sizeof(from->ip), (__be32 *)&to->ip, sizeof(to->ip), 0);
	__u32 tcp_diff = bpf_csum_diff((__be32 *)&from->tcp, tcp_size, (__be32 *)&to->tcp, tcp_size, 0);
	__u64 size = sizeof(to->ip) + from->tcp.doff * 4;

	barrier_var(size);
	return size >= offsetof(struct segment, options) && size <= sizeof(*to) &&
	       !bpf_skb_store_bytes(skb, ETH_HLEN, to, size, 0) &&
	       !bpf_l3_csum_replace(skb, ETH_HLEN + offsetof(struct iphdr, check), 0, ip_diff, 0) &&
	       !bpf_l4_csum_replace(skb, tcp_check, from->ip.saddr, to->ip.saddr, BPF_F_PSEUDO_HDR | sizeof(__be32)) &&
	       !bpf_l4_csum_replace(skb, tcp_check, from->ip.daddr, to->ip.daddr, BPF_F_PSEUDO_HDR | sizeof(__be32)) &&
	       !bpf_l4_csum_replace(skb, tcp_check, 0, tcp_diff, 0);
}
