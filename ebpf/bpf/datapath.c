// The two programs of a sandbox's namespace: from_guest on the tap's ingress
// and to_guest on the veth's. No packet reaches that namespace's own stack.
//
// They translate between the guest's view, which is the same in every sandbox,
// and the node's:
//
//	guest_addr        <->  slot->addr
//	gateway_addr      <->  node_addr
//	gateway_addr:53   <->  node_addr:dns_udp_port or dns_tcp_port

#include "packet.h"

#include <linux/pkt_cls.h>

#define DNS_PORT bpf_htons(53)
#define ARP_ETHERNET 1
#define ARP_REQUEST 1
#define ARP_REPLY 2

// Set before loading.
volatile const __be32 guest_addr;
volatile const __be32 gateway_addr;
volatile const __be32 node_addr;
volatile const __be16 dns_udp_port;
volatile const __be16 dns_tcp_port;
volatile const __u8 gateway_mac[ETH_ALEN];

struct counters {
	__u64 bytes;
	__u64 packets;
	__u64 drops;
};

struct slot {
	struct counters sent;
	struct counters received;
	__be32 addr;
};

// Keyed by the tap's interface index, which is even and which no other slot
// has. The veth has the next index.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 65536);
	__type(key, __u32);
	__type(value, struct slot);
} slots SEC(".maps");

struct prefix {
	__u32 bits;
	__be32 addr;
};

// The destinations that no guest may send to.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 64);
	__type(key, struct prefix);
	__type(value, __u8);
} denied SEC(".maps");

enum direction { FROM_GUEST, TO_GUEST };

static __always_inline __be16 dns_port(const struct packet *p)
{
	return p->ip.protocol == IPPROTO_TCP ? dns_tcp_port : dns_udp_port;
}

// Translates one packet or quote, whose end named guest is the guest's. It
// refuses addresses that belong to the other view: they are forged.
static __always_inline bool translate_headers(struct __sk_buff *skb, const struct slot *slot, const struct packet *p,
					      enum direction direction, enum end guest)
{
	bool out = direction == FROM_GUEST;
	enum end peer = guest == SOURCE ? DESTINATION : SOURCE;
	__be32 guest_from = out ? guest_addr : slot->addr, guest_to = out ? slot->addr : guest_addr;
	__be32 node_from = out ? gateway_addr : node_addr, node_to = out ? node_addr : gateway_addr;
	__be16 dns_from = out ? DNS_PORT : dns_port(p), dns_to = out ? dns_port(p) : DNS_PORT;

	if (address(p, guest) != guest_from || address(p, peer) == guest_to || address(p, peer) == node_to)
		return false;
	if (!set_address(skb, p, guest, guest_to))
		return false;
	if (address(p, peer) != node_from)
		return true;
	if (!set_address(skb, p, peer, node_to))
		return false;
	if (!p->has_ports)
		return true;
	if (p->ports[peer] == dns_from)
		return set_port(skb, p, peer, dns_to);
	return p->ports[peer] != dns_to;
}

static __always_inline bool translate(struct __sk_buff *skb, const struct slot *slot, const struct packet *p,
				      enum direction direction)
{
	enum end guest = direction == FROM_GUEST ? SOURCE : DESTINATION;
	struct packet quote = {};

	if (!translate_headers(skb, slot, p, direction, guest))
		return false;
	if (!is_icmp_error(p))
		return true;
	if (!parse_quote(skb, p, &quote))
		return false;
	// Only the node may report on the guest's traffic with the node.
	if (direction == TO_GUEST && quote.ip.daddr == node_addr && p->ip.saddr != node_addr)
		return false;
	// The quoted packet went the other way.
	return translate_headers(skb, slot, &quote, direction, guest == SOURCE ? DESTINATION : SOURCE);
}

// The egress policy. What it lets through to the node must still satisfy the
// node's nftables table, which knows its addresses and connections.
static __always_inline bool may_send(const struct packet *p)
{
	struct prefix destination = { .bits = 32, .addr = p->ip.daddr };

	if (p->ip.daddr == gateway_addr)
		return !is_tcp(p) || !p->tcp.syn || p->tcp.ack || p->tcp.dest == DNS_PORT;
	return !bpf_map_lookup_elem(&denied, &destination);
}

struct arp {
	__be16 hardware, protocol;
	__u8 hardware_len, protocol_len;
	__be16 operation;
	__u8 sender_mac[ETH_ALEN];
	__be32 sender_addr;
	__u8 target_mac[ETH_ALEN];
	__be32 target_addr;
} __attribute__((packed));

// Replaces the guest's request for the gateway's MAC with the answer.
static __always_inline bool turn_into_arp_reply(struct __sk_buff *skb)
{
	struct arp arp;

	if (bpf_skb_load_bytes(skb, ETH_HLEN, &arp, sizeof(arp)) || arp.hardware != bpf_htons(ARP_ETHERNET) ||
	    arp.protocol != bpf_htons(ETH_P_IP) || arp.hardware_len != ETH_ALEN ||
	    arp.protocol_len != sizeof(__be32) || arp.operation != bpf_htons(ARP_REQUEST) ||
	    arp.sender_addr != guest_addr || arp.target_addr != gateway_addr)
		return false;

	arp.operation = bpf_htons(ARP_REPLY);
	arp.sender_addr = gateway_addr;
	arp.target_addr = guest_addr;
	for (int i = 0; i < ETH_ALEN; i++) {
		arp.target_mac[i] = arp.sender_mac[i];
		arp.sender_mac[i] = gateway_mac[i];
	}
	return !bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_dest), arp.target_mac, ETH_ALEN, 0) &&
	       !bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_source), arp.sender_mac, ETH_ALEN, 0) &&
	       !bpf_skb_store_bytes(skb, ETH_HLEN, &arp, sizeof(arp), 0);
}

static __always_inline void count(struct counters *c, const struct __sk_buff *skb)
{
	__sync_fetch_and_add(&c->bytes, skb->len);
	__sync_fetch_and_add(&c->packets, 1);
}

static __always_inline int drop(struct counters *c)
{
	__sync_fetch_and_add(&c->drops, 1);
	return TC_ACT_SHOT;
}

SEC("tcx/ingress")
int from_guest(struct __sk_buff *skb)
{
	__u32 tap = skb->ingress_ifindex;
	struct slot *slot = bpf_map_lookup_elem(&slots, &tap);
	struct packet p = {};

	if (!slot)
		return TC_ACT_SHOT;
	if (skb->protocol == bpf_htons(ETH_P_ARP))
		return turn_into_arp_reply(skb) ? bpf_redirect(tap, 0) : drop(&slot->sent);
	if (!parse(skb, &p) || p.ip.saddr != guest_addr)
		return drop(&slot->sent);
	if (!may_send(&p)) {
		drop(&slot->sent);
		return is_tcp(&p) && !p.tcp.rst && turn_into_reset(skb, &p) ? bpf_redirect(tap, 0) : TC_ACT_SHOT;
	}
	if (!translate(skb, slot, &p, FROM_GUEST))
		return drop(&slot->sent);
	count(&slot->sent, skb);
	// Straight to the ingress of the node's end, past this end's queue.
	return bpf_redirect_peer(tap + 1, 0);
}

SEC("tcx/ingress")
int to_guest(struct __sk_buff *skb)
{
	__u32 tap = skb->ingress_ifindex - 1;
	struct slot *slot = bpf_map_lookup_elem(&slots, &tap);
	struct packet p = {};

	if (!slot)
		return TC_ACT_SHOT;
	if (!parse(skb, &p) || !translate(skb, slot, &p, TO_GUEST))
		return drop(&slot->received);
	count(&slot->received, skb);
	return bpf_redirect(tap, 0);
}

char program_license[] SEC("license") = "Dual MIT/GPL";
