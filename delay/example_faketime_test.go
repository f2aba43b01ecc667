package delay_test

import (
	"context"
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
)

// On the memory backend inside testing/synctest, a 30-minute timeout is tested
// in a millisecond, and on both sides of its deadline.
func Example_fakeTime() {
	t := new(testing.T) // a test function has its own

	// On more processors, Go 1.26's race detector can crash in fake time.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))

	synctest.Test(t, func(t *testing.T) {
		client := delay.New(memory.New())
		defer client.Close()
		restocked := make(chan string, 1)
		go func() {
			_ = client.Consume(t.Context(), "orders.timeout", func(_ context.Context, d delay.Delivery) error {
				restocked <- string(d.Body)
				return nil
			})
		}()
		if err := client.Publish(t.Context(), "orders.timeout", delay.After(30*time.Minute, []byte("order-42"))); err != nil {
			t.Fatal(err)
		}

		time.Sleep(30*time.Minute - time.Millisecond)
		synctest.Wait()
		fmt.Println("a millisecond before:", len(restocked), "restocked")

		time.Sleep(time.Millisecond)
		synctest.Wait()
		fmt.Println("after 30 minutes:", len(restocked), "restocked")
	})
	// Output:
	// a millisecond before: 0 restocked
	// after 30 minutes: 1 restocked
}
