// The two programs of a sandbox's namespace: aenv_from_guest on the tap's ingress
// and aenv_to_guest on the veth's. No packet reaches that namespace's own stack.
//
// They translate between the guest's view, which is the same in every sandbox,
// and the node's:
//
//	guest_addr        <->  slot->addr
//	gateway_addr      <->  node_addr
//	gateway_addr:53   <->  node_addr:dns_udp_port or dns_tcp_port

#include "policy.h"

#include <linux/pkt_cls.h>

#define DNS_PORT bpf_htons(53)
#define FIRST_TAP 256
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

struct flow {
	__be32 slot_addr, peer_addr;
	__be16 guest_port, peer_port;
};

// Connections that a change of policy has cut off. Each may send its peer one
// reset: with more, a guest could signal in their sequence numbers.
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 16384);
	__type(key, struct flow);
	__type(value, __u8);
} aenv_ending SEC(".maps");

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

// quote is read only if p is an ICMP error.
static __always_inline bool translate(struct __sk_buff *skb, const struct slot *slot, const struct packet *p,
				      const struct packet *quote, enum direction direction)
{
	enum end guest = direction == FROM_GUEST ? SOURCE : DESTINATION;

	if (!translate_headers(skb, slot, p, direction, guest))
		return false;
	if (!is_icmp_error(p))
		return true;
	// Only the node may report on the guest's traffic with the node.
	if (direction == TO_GUEST && quote->ip.daddr == node_addr && p->ip.saddr != node_addr)
		return false;
	// The quoted packet went the other way.
	return translate_headers(skb, slot, quote, direction, guest == SOURCE ? DESTINATION : SOURCE);
}

static __always_inline struct peer peer_at(const struct packet *p, enum end end)
{
	bool ported = p->ip.protocol == IPPROTO_TCP || p->ip.protocol == IPPROTO_UDP;

	return (struct peer){
		.addr = address(p, end), .protocol = p->ip.protocol,
		.port = p->has_ports ? bpf_ntohs(p->ports[end]) : 0, .port_elsewhere = ported && !p->has_ports,
	};
}

// A guest may answer the node, and ask it about names once it has a policy.
static __always_inline enum reason judge_for_gateway(const struct policy *policy, const struct packet *p)
{
	if (p->has_ports && p->ports[DESTINATION] == DNS_PORT)
		return policy->version == VERSION_CLOSED ? REASON_UNASSIGNED : PASS;
	return is_tcp(p) && p->tcp.syn && !p->tcp.ack ? REASON_PRIVATE : PASS;
}

// Decides about a frame, and translates it if it may pass.
static __always_inline enum reason admit(struct __sk_buff *skb, __u32 tap, struct slot *slot, struct packet *p,
					 struct peer *peer, enum direction direction)
{
	bool out = direction == FROM_GUEST;
	__u32 number = (tap - FIRST_TAP) / 2;
	struct policy *policy = bpf_map_lookup_elem(&aenv_policies, &number);
	struct packet quote = {};
	enum reason reason = PASS;

	if (!policy || !parse(skb, p))
		return REASON_MALFORMED;
	*peer = peer_at(p, out ? DESTINATION : SOURCE);
	if (out ? p->ip.saddr != guest_addr : p->ip.daddr != slot->addr)
		return REASON_SPOOFED;
	if (is_icmp_error(p)) {
		if (!parse_quote(skb, p, &quote))
			return REASON_MALFORMED;
		if (!out) // any router may report on an allowed flow
			*peer = peer_at(&quote, DESTINATION);
	}

	if (peer->addr != (out ? gateway_addr : node_addr)) {
		reason = judge(number, policy, peer);
		if (reason == PASS && !within_rate(&slot->paid_at[direction], policy->mbps[direction], skb->len))
			reason = REASON_RATE;
	} else if (out) {
		reason = judge_for_gateway(policy, p);
	}
	return reason == PASS && !translate(skb, slot, p, &quote, direction) ? REASON_SPOOFED : reason;
}

// What may pass later is dropped in silence, so that it is sent again.
static __always_inline bool calls_for_reset(enum reason reason, const struct packet *p)
{
	return (reason == REASON_POLICY || reason == REASON_PRIVATE) && is_tcp(p) && !p->tcp.rst;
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

SEC("tcx/ingress")
int aenv_from_guest(struct __sk_buff *skb)
{
	__u32 tap = skb->ingress_ifindex, veth = tap + 1;
	struct slot *slot = bpf_map_lookup_elem(&aenv_slots, &tap);
	struct packet p = {};
	struct peer peer = {};

	if (!slot)
		return TC_ACT_SHOT;
	if (skb->protocol == bpf_htons(ETH_P_ARP) && turn_into_arp_reply(skb))
		return bpf_redirect(tap, 0);
	if (skb->protocol == bpf_htons(ETH_P_RARP)) // QEMU announces each guest that it restores
		return TC_ACT_SHOT;
	enum reason reason = admit(skb, tap, slot, &p, &peer, FROM_GUEST);
	if (reason == PASS) {
		count(slot, FROM_GUEST, skb->len);
		// Straight to the ingress of the node's end, past this end's queue.
		return bpf_redirect_peer(veth, 0);
	}

	count_drop(slot, FROM_GUEST, reason, &peer);
	if (!calls_for_reset(reason, &p))
		return TC_ACT_SHOT;
	struct flow flow = { slot->addr, p.ip.daddr, p.tcp.source, p.tcp.dest };
	if (!bpf_map_delete_elem(&aenv_ending, &flow))
		send_reset_on(skb, &p, slot->addr, p.ip.daddr, veth);
	return turn_into_reset(skb, &p) ? bpf_redirect(tap, 0) : TC_ACT_SHOT;
}

SEC("tcx/ingress")
int aenv_to_guest(struct __sk_buff *skb)
{
	__u32 veth = skb->ingress_ifindex, tap = veth - 1;
	struct slot *slot = bpf_map_lookup_elem(&aenv_slots, &tap);
	struct packet p = {};
	struct peer peer = {};

	if (!slot)
		return TC_ACT_SHOT;
	enum reason reason = admit(skb, tap, slot, &p, &peer, TO_GUEST);
	if (reason == PASS) {
		count(slot, TO_GUEST, skb->len);
		return bpf_redirect(tap, 0);
	}

	count_drop(slot, TO_GUEST, reason, &peer);
	if (!calls_for_reset(reason, &p))
		return TC_ACT_SHOT;
	send_reset_on(skb, &p, p.ip.saddr, guest_addr, tap);
	return turn_into_reset(skb, &p) ? bpf_redirect(veth, 0) : TC_ACT_SHOT;
}

char program_license[] SEC("license") = "Dual MIT/GPL";
