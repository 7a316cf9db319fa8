package layer

import (
	"bytes"
	"strings"
	"testing"
)

func checksummed(file []byte) bool {
	return Checksummed(file[:min(len(file), HeadSize)], int64(len(file)))
}

func TestChecksummed(t *testing.T) {
	l, _ := sample()
	file := packed(t, l)
	header := zPackedFrame(flagHeader)
	header.blockCRCs = false
	if !checksummed(file) {
		t.Error("a packed layer has no checksums")
	}
	for name, file := range map[string][]byte{
		"bare LSMT": unzipped(file), "a ZFile without them": append(header.encode(), file[zFrameSize:]...), "a scrap": file[:100],
	} {
		if checksummed(file) {
			t.Errorf("%s has checksums", name)
		}
	}
	for _, name := range []string{"hello-world.obd", "ext4_64.tar.gz"} {
		t.Run(name, func(t *testing.T) {
			if !checksummed(upstreamLayer(t, name)) {
				t.Error("it has no checksums")
			}
		})
	}
}

func TestCheckUpstreamCountsRecords(t *testing.T) {
	most := roundDown(upstreamRecords, recordsPerPage)
	for _, records := range []int64{most, most + 1} {
		spans := make([]span, records)
		for i := range records {
			spans[i] = span{off: 2 * i * sectorSize, end: (2*i + 1) * sectorSize, pos: noPos, zero: true}
		}
		file := packed(t, newIndexed(nil, 2*records*sectorSize, spans))
		err := CheckUpstream(bytes.NewReader(file), int64(len(file)))
		if refused := err != nil && strings.Contains(err.Error(), "records"); refused != (records > most) || !refused && err != nil {
			t.Errorf("%d records: %v", records, err)
		}
	}
}
