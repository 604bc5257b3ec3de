package probe

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFilteredAndNestedProjectionsRequireThePathInEveryElement(t *testing.T) {
	body := []byte(`{"nodes": [
		{"role": "db", "state": "up", "disks": [{"state": "up", "id": 1}, {"state": "up"}]},
		{"role": "db", "state": "up", "lag": 1, "disks": []},
		{"role": "web", "state": "down", "disks": [{"state": "up"}]}]}`)
	for path, expected := range map[string]string{
		`nodes.#(role=="db")#.state`:         "",
		`nodes.#.disks.#.state`:              "",
		`nodes.#(role=="db")#.disks.#.state`: "",
		`nodes.#(role=="db").state`:          "",
		`nodes.#(role=="web")#.state`:        "is not as expected",
		`nodes.#(role=="db")#.typo`:          "for 0 of 2 elements",
		`nodes.#(role=="db")#.lag`:           "for 1 of 2 elements",
		`nodes.#(role=="cache")#.state`:      "for 0 of 0 elements",
		`nodes.#.disks.#.id`:                 "for 1 of 3 elements",
	} {
		err := checkJSON(map[string]string{path: "!= down"}, body)
		if expected == "" {
			assert.NoError(t, err, path)
		} else {
			assert.ErrorContains(t, err, expected, path)
		}
	}
}
