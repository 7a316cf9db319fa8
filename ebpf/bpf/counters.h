// What the programs record: a slot's traffic and latest drops, and the node's totals.
#pragma once

#include "packet.h"

#define RECENT_DROPS 16

enum direction { FROM_GUEST, TO_GUEST };

enum reason {
	REASON_MALFORMED,
	REASON_SPOOFED,
	REASON_PRIVATE,
	REASON_POLICY,
	REASON_UNASSIGNED,
	REASON_RATE,
	PASS,
};

// The end of a packet that is not the guest's.
struct peer {
	__be32 addr;
	__u16 port; // 0 if the packet has none
	__u8 protocol;
	bool port_elsewhere; // in an earlier fragment
};

struct counters {
	__u64 bytes;
	__u64 packets;
	__u64 drops[PASS]; // by reason
};

// A run of drops that were alike.
struct drop {
	__u64 time; // of the last, in nanoseconds since boot
	struct peer peer;
	__u32 count;
	enum reason reason;
	enum direction direction;
};

struct slot {
	__be32 addr;
	__u32 latest; // index into recent
	struct counters traffic[2]; // by direction
	__u64 paid_at[2]; // likewise
	struct drop recent[RECENT_DROPS];
};

// Keyed by the tap's interface index, which is even and which no other slot
// has. The veth has the next index.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, __u32);
	__type(value, struct slot);
} aenv_slots SEC(".maps");

// By direction.
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 2);
	__type(key, __u32);
	__type(value, struct counters);
} aenv_totals SEC(".maps");

static __always_inline struct counters *totals(__u32 direction)
{
	return bpf_map_lookup_elem(&aenv_totals, &direction);
}

static __always_inline void count(struct slot *slot, enum direction direction, __u32 bytes)
{
	struct counters *all = totals(direction);

	__sync_fetch_and_add(&slot->traffic[direction].bytes, bytes);
	__sync_fetch_and_add(&slot->traffic[direction].packets, 1);
	if (all) {
		all->bytes += bytes;
		all->packets++;
	}
}

// The counters are exact. Two CPUs at once may garble an entry of recent.
static __always_inline void count_drop(struct slot *slot, enum direction direction, enum reason reason,
				       const struct peer *peer)
{
	struct counters *all = totals(direction);
	__u32 latest = slot->latest;
	struct drop *drop = &slot->recent[latest % RECENT_DROPS];

	if (reason >= PASS)
		return;
	__sync_fetch_and_add(&slot->traffic[direction].drops[reason], 1);
	if (all)
		all->drops[reason]++;

	if (!drop->count || drop->reason != reason || drop->direction != direction || drop->peer.addr != peer->addr ||
	    drop->peer.port != peer->port || drop->peer.protocol != peer->protocol) {
		slot->latest = ++latest;
		drop = &slot->recent[latest % RECENT_DROPS];
		*drop = (struct drop){ .peer = *peer, .reason = reason, .direction = direction };
	}
	drop->count++;
	drop->time = bpf_ktime_get_boot_ns();
}
