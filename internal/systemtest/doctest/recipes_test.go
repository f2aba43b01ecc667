package doctest

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/anydelay/anydelay/backends/memory"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/testkit/bubble"
)

func TestTheManualHasTheTestedRecipes(t *testing.T) {
	source, err := os.ReadFile("recipes_code_test.go")
	require.NoError(t, err)
	_, recipes, _ := strings.Cut(string(source), "\n)\n\n")
	for recipe := range strings.SplitAfterSeq(recipes, "\n}\n") {
		assert.Contains(t, pages(t)[root+"/docs/getting-started.md"], strings.TrimSpace(recipe))
	}
}

// consuming returns a client that calls h, in fake time, until the test ends.
func consuming(t *testing.T, topic string, h delay.Handler) *delay.Client {
	client := delay.New(memory.New())
	t.Cleanup(func() { client.Close() })
	go client.Consume(t.Context(), topic, h) //nolint:errcheck // it ends with the test
	return client
}

// interrupted calls after once a message is stored.
type interrupted struct {
	*delay.Client
	after func() error
}

func (p interrupted) Publish(ctx context.Context, topic string, msgs ...delay.Message) error {
	return errors.Join(p.Client.Publish(ctx, topic, msgs...), p.after())
}

// withOrders gives a test a way to place an order with an interruption, and to read its state.
func withOrders(t *testing.T, test func(t *testing.T, place func(after func() error) error, state func() string)) {
	bubble.Test(t, func(t *testing.T) {
		db, err := sql.Open("sqlite", ":memory:")
		require.NoError(t, err)
		t.Cleanup(func() { db.Close() })
		db.SetMaxOpenConns(1)
		_, err = db.Exec(`CREATE TABLE orders (id TEXT PRIMARY KEY, state TEXT, timeout TEXT UNIQUE)`)
		require.NoError(t, err)
		client := consuming(t, "orders.timeout", func(ctx context.Context, d delay.Delivery) error { return expireOrder(ctx, db, d) })
		test(t, func(after func() error) error {
			return placeOrder(t.Context(), db, interrupted{client, after}, "order-42")
		}, func() (state string) {
			synctest.Wait()
			require.NoError(t, db.QueryRow(`SELECT state FROM orders`).Scan(&state))
			return state
		})
	})
}

func TestACommitSlowerThanTheDelayLosesNoTimeout(t *testing.T) {
	withOrders(t, func(t *testing.T, place func(func() error) error, state func() string) {
		require.ErrorContains(t, place(func() error { time.Sleep(time.Hour); return nil }), "expired")
		assert.Equal(t, "expired", state())
	})
}

func TestAnOrphanedTimeoutSparesARetriedOrder(t *testing.T) {
	withOrders(t, func(t *testing.T, place func(func() error) error, state func() string) {
		require.Error(t, place(func() error { return errors.New("crash") }))
		time.Sleep(20 * time.Minute)
		require.NoError(t, place(func() error { return nil }))
		time.Sleep(30*time.Minute - time.Millisecond)
		assert.Equal(t, "unpaid", state())
		time.Sleep(time.Millisecond)
		assert.Equal(t, "expired", state())
	})
}
