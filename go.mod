module github.com/bartender/bartender

go 1.27.0

require (
	github.com/andybalholm/brotli v1.4.0
	github.com/gobwas/httphead v0.1.0
	github.com/gobwas/ws v1.6.1
	github.com/klauspost/compress v1.21.1
	github.com/miekg/dns v1.1.76
	github.com/moby/sys/mountinfo v0.8.0
	github.com/stretchr/testify v1.12.1
	github.com/tidwall/gjson v1.22.4
	go.etcd.io/bbolt v1.5.1
	go.yaml.in/yaml/v3 v3.0.6
	golang.org/x/net v0.65.0
	golang.org/x/sys v0.51.0
	golang.org/x/text v0.45.0
)

require (
	github.com/tidwall/match v1.2.3 // indirect
	github.com/tidwall/pretty v1.4.0 // indirect
)
