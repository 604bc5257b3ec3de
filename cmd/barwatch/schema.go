package main

import (
	"cmp"
	"reflect"
	"regexp"
	"strings"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/notify"
	"github.com/bartender/bartender/monitor/probe"
)

// implementations lists the concrete types for each interface type. The YAML key of such a field
// is the lower-case name of the concrete type.
var implementations = map[reflect.Type][]reflect.Type{
	reflect.TypeFor[monitor.Probe](): listTypes[monitor.Probe](probe.HTTP{}, probe.TCP{}, probe.DNS{}, probe.Disk{},
		probe.Memory{}, probe.Swap{}, probe.CPU{}, probe.Load{}, probe.Process{}, probe.Command{}, probe.File{}, probe.Ping{}, monitor.Heartbeat{}),
	reflect.TypeFor[monitor.Action](): listTypes[monitor.Action](notify.Webhook{}, notify.Alertmanager{}, notify.Mail{},
		notify.Slack{}, notify.Mattermost{}, notify.Discord{}, notify.Ntfy{}, notify.Pushover{}, notify.Command{}, notify.Log{}),
}

// shorthandKeys gives the key that a scalar sets for each struct type: "http: URL" means "http: {url: URL}".
var shorthandKeys = map[reflect.Type]string{
	reflect.TypeFor[probe.HTTP](): "url", reflect.TypeFor[probe.TCP](): "address", reflect.TypeFor[probe.DNS](): "name",
	reflect.TypeFor[probe.Ping](): "host", reflect.TypeFor[probe.Disk](): "path", reflect.TypeFor[probe.File](): "path",
	reflect.TypeFor[notify.Webhook](): "url", reflect.TypeFor[notify.Alertmanager](): "url", reflect.TypeFor[notify.Ntfy](): "url",
	reflect.TypeFor[notify.Slack](): "url", reflect.TypeFor[notify.Mattermost](): "url", reflect.TypeFor[notify.Discord](): "url",
}

func listTypes[T any](values ...T) (types []reflect.Type) {
	for _, v := range values {
		types = append(types, reflect.TypeOf(v))
	}
	return types
}

// fieldInfo is the index of the struct field that a key sets, and the type to decode its value as.
type fieldInfo struct {
	index int
	typ   reflect.Type
}

var (
	fieldCache          = map[reflect.Type]map[string]fieldInfo{}
	wordBoundaryPattern = regexp.MustCompile(`([a-z])([A-Z])|([A-Z])([A-Z][a-z])`)
)

// lookupFields returns the fields of struct type t by YAML key: RaiseAfter is raise_after, and
// PIDFile is pid_file.
func lookupFields(t reflect.Type) map[string]fieldInfo {
	if fieldCache[t] == nil {
		fieldCache[t] = map[string]fieldInfo{}
		for f := range t.Fields() {
			for _, kind := range implementations[f.Type] {
				fieldCache[t][strings.ToLower(kind.Name())] = fieldInfo{f.Index[0], kind}
			}
			key := cmp.Or(f.Tag.Get("yaml"), strings.ToLower(wordBoundaryPattern.ReplaceAllString(f.Name, "$1${3}_$2$4")))
			if implementations[f.Type] == nil && key != "-" {
				fieldCache[t][key] = fieldInfo{f.Index[0], f.Type}
			}
		}
	}
	return fieldCache[t]
}
