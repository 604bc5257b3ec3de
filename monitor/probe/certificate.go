package probe

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/internal/netconfig"
)

const day = 24 * time.Hour

func validateTLS(ca string, certExpiry time.Duration) error {
	if certExpiry < 0 {
		return fmt.Errorf("cert_expiry is negative: %v", certExpiry)
	}
	_, err := netconfig.LoadTLSConfig(ca)
	return err
}

func compareExpiry(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }

// findLimitingCertificate returns the certificate whose expiry will make verification fail: the
// first to expire in the verified chain that stays valid longest.
func findLimitingCertificate(conn *tls.ConnectionState) *x509.Certificate {
	if len(conn.VerifiedChains) == 0 {
		return conn.PeerCertificates[0]
	}
	var earliestPerChain []*x509.Certificate
	for _, chain := range conn.VerifiedChains {
		earliestPerChain = append(earliestPerChain, slices.MinFunc(chain, compareExpiry))
	}
	return slices.MaxFunc(earliestPerChain, compareExpiry)
}

// evaluateCertificates returns the worst expiry result of certs, for a probe that otherwise passed
// with the given cause. The default thresholds are lower for a short-lived certificate, which is
// renewed only days or hours before it expires.
func evaluateCertificates(certs []*x509.Certificate, warningThreshold time.Duration, cause string) monitor.Result {
	if len(certs) == 0 {
		return monitor.Result{Cause: cause}
	}
	var worst monitor.Result
	for _, cert := range slices.SortedFunc(slices.Values(certs), compareExpiry) {
		r := evaluateCertificate(cert, warningThreshold, cause)
		if worst.Cause == "" || r.Level > worst.Level {
			worst = r
		}
	}
	return worst
}

func evaluateCertificate(cert *x509.Certificate, warningThreshold time.Duration, cause string) monitor.Result {
	lifetime, remaining := cert.NotAfter.Sub(cert.NotBefore), time.Until(cert.NotAfter)
	warningThreshold = cmp.Or(warningThreshold, min(14*day, lifetime/6))
	if remaining <= 0 {
		return monitor.Critical.Resultf("the certificate expired %s ago", monitor.Age(-remaining))
	}
	if remaining >= warningThreshold {
		return monitor.OK.Resultf("%s; the certificate has %s left", cause, monitor.Age(remaining))
	}
	r := monitor.Warning.Resultf("the certificate expires in %s, on %s", monitor.Age(remaining), cert.NotAfter.Format(time.DateOnly))
	r.Advisory = true
	if remaining < min(3*day, lifetime/10) {
		r.Level = monitor.Critical
	}
	return r
}
