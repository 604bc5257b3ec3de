package sys

import "net/netip"

// MaxBatch is the maximum number of datagrams that one SendBatch or RecvBatch call transfers.
const MaxBatch = 64

// A Datagram is one message with its source or destination address.
type Datagram struct {
	Data []byte
	Addr netip.AddrPort
}

// SendFirst is SendBatch for a Kernel that sends one datagram at a time.
func SendFirst(k Kernel, fd, family int, batch []Datagram) (n int, err error) {
	first := batch[0]
	if first.Addr.IsValid() {
		err = k.SendTo(fd, family, first.Data, first.Addr)
	} else {
		_, err = k.Send(fd, first.Data)
	}
	if err != nil {
		return 0, err
	}
	return 1, nil
}

// RecvFirst is RecvBatch for a Kernel that receives one datagram at a time.
func RecvFirst(k Kernel, fd int, batch []Datagram) (int, error) {
	buf := batch[0].Data[:cap(batch[0].Data)]
	n, from, err := k.RecvFrom(fd, buf)
	if err != nil {
		return 0, err
	}
	batch[0] = Datagram{buf[:n], from}
	return 1, nil
}
