package delay_test

import (
	"context"
	"fmt"
	"time"

	"github.com/anydelay/anydelay/delay"
)

// A key ties messages to a customer, so that they can be found and cancelled without their IDs.
func ExampleClient_Waiting() {
	ctx := context.Background()
	client, err := delay.Open(ctx, "memory:")
	check(err)
	defer client.Close()
	remind := func(customer, text string, in time.Duration) {
		msg := delay.After(in, []byte(text))
		msg.Key = customer
		check(client.Publish(ctx, "reminders", msg))
	}
	remind("ada", "your trial ends", 72*time.Hour)
	remind("bob", "your cart is waiting", time.Hour)
	remind("ada", "welcome", 2*time.Hour)
	remind("bob", "rate your order", 24*time.Hour)

	for p, err := range client.Waiting(ctx, "reminders", delay.Filter{Key: "bob"}) {
		check(err)
		check(client.Cancel(ctx, "reminders", p.ID))
	}
	for p, err := range client.Waiting(ctx, "reminders", delay.Filter{Soonest: 10}) {
		check(err)
		fmt.Printf("in %.0f h, to %s: %s\n", time.Until(p.At).Hours(), p.Key, p.Body)
	}
	// Output:
	// in 2 h, to ada: welcome
	// in 72 h, to ada: your trial ends
}
