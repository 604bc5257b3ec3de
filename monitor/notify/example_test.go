package notify_test

import (
	"context"
	"fmt"

	"github.com/bartender/bartender/monitor"
	"github.com/bartender/bartender/monitor/notify"
)

func ExampleCommand() {
	restart := notify.Command{"sh", "-c", `echo "no unit is named $BARWATCH_CHECK" >&2; exit 5`}
	fmt.Println(restart.Do(context.Background(), monitor.Notice{Check: "shop"}))
	// Output: exit status 5: no unit is named shop
}
