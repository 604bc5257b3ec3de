package sys

import (
	"net"
	"strconv"
	"sync/atomic"
	"time"
)

// zoneCacheTTL is the maximum age of zoneCache, and so how long the old name of a renamed
// interface is still used.
const zoneCacheTTL = time.Minute

// A zoneTable maps between interface indexes and names, which are IPv6 zones. net.Interfaces
// is far slower than sending a datagram, so the latest table is cached.
type zoneTable struct {
	names     map[uint32]string
	indexes   map[string]uint32
	createdAt time.Time
}

var zoneCache atomic.Pointer[zoneTable]

func getCachedZones() *zoneTable {
	if t := zoneCache.Load(); t != nil && time.Since(t.createdAt).Abs() < zoneCacheTTL {
		return t
	}
	return refreshZones()
}

func refreshZones() *zoneTable {
	t := &zoneTable{names: map[uint32]string{}, indexes: map[string]uint32{}, createdAt: time.Now()}
	interfaces, _ := net.Interfaces() // on error, zones are decimal indexes
	for _, ifi := range interfaces {
		t.names[uint32(ifi.Index)] = ifi.Name
		t.indexes[ifi.Name] = uint32(ifi.Index)
	}
	zoneCache.Store(t)
	return t
}

// lookupZoneName returns the name of the interface with the given index, or index in decimal
// if there is none.
func lookupZoneName(index uint32) string {
	if name, ok := getCachedZones().names[index]; ok {
		return name
	}
	if name, ok := refreshZones().names[index]; ok {
		return name
	}
	return strconv.FormatUint(uint64(index), 10)
}

// lookupZoneIndex is the inverse of lookupZoneName. It returns 0 if zone is empty or unknown.
func lookupZoneIndex(zone string) uint32 {
	if zone == "" {
		return 0
	}
	if index, ok := getCachedZones().indexes[zone]; ok {
		return index
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index)
	}
	return refreshZones().indexes[zone]
}
