package ebpf

import "github.com/prometheus/client_golang/prometheus"

var (
	bytesMetric   = prometheus.NewDesc("aenv_network_bytes_total", "Bytes that guests have sent and received.", []string{"direction"}, nil)
	packetsMetric = prometheus.NewDesc("aenv_network_packets_total", "Frames that guests have sent and received.", []string{"direction"}, nil)
	dropsMetric   = prometheus.NewDesc("aenv_network_drops_total", "Frames and DNS queries that were dropped.", []string{"direction", "reason"}, nil)
)

// Describe and Collect make a Network a prometheus.Collector of its totals.
func (n *Network) Describe(out chan<- *prometheus.Desc) {
	out <- bytesMetric
	out <- packetsMetric
	out <- dropsMetric
}

// Collect reads the maps.
func (n *Network) Collect(out chan<- prometheus.Metric) {
	totals, err := n.Totals()
	if err != nil {
		out <- prometheus.NewInvalidMetric(bytesMetric, err)
		return
	}
	for direction, c := range map[string]Counters{"sent": totals.Sent, "received": totals.Received} {
		out <- prometheus.MustNewConstMetric(bytesMetric, prometheus.CounterValue, float64(c.Bytes), direction)
		out <- prometheus.MustNewConstMetric(packetsMetric, prometheus.CounterValue, float64(c.Packets), direction)
		for reason, drops := range c.Drops {
			out <- prometheus.MustNewConstMetric(dropsMetric, prometheus.CounterValue, float64(drops), direction, Reason(reason).String())
		}
	}
}
