// Whom a guest may exchange packets with, and how fast. The daemon writes these maps.
#pragma once

#include "counters.h"

#define MAX_SLOTS 65536
#define MAX_OPENED 64

// How far a guest may run ahead of its rate. It is longer than TCP's least
// retransmission timeout, so a sender that has stalled loses no allowance.
#define BURST_NS 250000000

// Set before loading.
volatile const __be32 range_addr;
volatile const __be32 range_mask;
volatile const __u32 opened_count;

// A version that is neither of these names a set of rules.
enum version { VERSION_CLOSED, VERSION_OPEN };

// The daemon maps these into its memory, and changes each field with one store.
struct policy {
	enum version version;
	__u32 mbps[2]; // by enum direction; 0 is no limit
	__u32 unused;
};

// By slot number.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, MAX_SLOTS);
	__type(key, __u32);
	__type(value, struct policy);
} aenv_policies SEC(".maps");

struct rule_key {
	__u32 bits; // 32 more than the prefix has
	__u16 slot;
	__u16 version;
	__be32 addr;
};

enum action {
	ACTION_ALLOW,
	ACTION_RESOLVED, // allow, since an allowed name has this address
	ACTION_DENY,
	ACTION_DENY_INTERNET, // deny, but for what the operator has opened
};

struct rule {
	enum action action;
	// These are for a resolved address.
	__u32 used; // when it last was, in seconds since boot
	__u32 pattern; // a sum of the domain that opened it, for the next daemon
};

// The longest prefix decides, and what none matches is allowed.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 28);
	__type(key, struct rule_key);
	__type(value, struct rule);
} aenv_rules SEC(".maps");

struct prefix {
	__u32 bits;
	__be32 addr;
};

// The destinations that no rule can open.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 64);
	__type(key, struct prefix);
	__type(value, __u8);
} aenv_private SEC(".maps");

struct opened {
	__be32 addr, mask;
	__u16 first_port, last_port; // both 0 for every port and protocol
};

// What the operator has opened to every guest.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_OPENED);
	__type(key, __u32);
	__type(value, struct opened);
} aenv_opened SEC(".maps");

static __always_inline bool is_opened(const struct peer *peer)
{
	if ((peer->addr & range_mask) == range_addr)
		return false;
	for (__u32 i = 0; i < opened_count && i < MAX_OPENED; i++) {
		__u32 key = i;
		const struct opened *o = bpf_map_lookup_elem(&aenv_opened, &key);

		if (!o || (peer->addr & o->mask) != o->addr)
			continue;
		// The node reassembles fragments before it forwards them, and so keeps
		// those whose first was refused.
		if (!o->last_port || peer->port_elsewhere || (peer->port >= o->first_port && peer->port <= o->last_port))
			return true;
	}
	return false;
}

static __always_inline enum action action_for(__u16 slot, __u16 version, __be32 addr)
{
	struct rule_key key = { .bits = 64, .slot = slot, .version = version, .addr = addr };
	struct rule *rule = bpf_map_lookup_elem(&aenv_rules, &key);

	if (!rule)
		return ACTION_ALLOW;
	enum action action = rule->action;
	if (action == ACTION_RESOLVED) {
		__u32 now = bpf_ktime_get_boot_ns() / 1000000000;

		if (rule->used != now)
			rule->used = now;
	}
	return action;
}

// Judges a packet to or from anywhere but the gateway. What it lets through must
// still satisfy the node's nftables table, which knows its addresses and connections.
static __always_inline enum reason judge(__u16 slot, const volatile struct policy *policy, const struct peer *peer)
{
	struct prefix destination = { .bits = 32, .addr = peer->addr };
	__u32 version = policy->version;
	enum action action = ACTION_ALLOW;

	if (version == VERSION_CLOSED)
		return REASON_UNASSIGNED;
	if (version != VERSION_OPEN) {
		action = action_for(slot, version, peer->addr);
		// Rules are deleted only after their version has been replaced. These may
		// have been half gone, so the packet is lost, and its sender tries again.
		if (policy->version != version)
			return REASON_UNASSIGNED;
	}
	if (action == ACTION_DENY)
		return REASON_POLICY;
	if (bpf_map_lookup_elem(&aenv_private, &destination))
		return is_opened(peer) ? PASS : REASON_PRIVATE;
	return action != ACTION_DENY_INTERNET || is_opened(peer) ? PASS : REASON_POLICY;
}

// Charges a frame to a limit. *paid_at is when all before it will have been paid for.
static __always_inline bool within_rate(__u64 *paid_at, __u32 mbps, __u32 bytes)
{
	if (!mbps)
		return true;
	__u64 now = bpf_ktime_get_boot_ns(), paid = *paid_at;

	if (paid > now + BURST_NS)
		return false;
	if (paid < now)
		*paid_at = now;
	__sync_fetch_and_add(paid_at, (__u64)bytes * 8000 / mbps);
	return true;
}
