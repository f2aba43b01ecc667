package conformance

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/delay/driver"
)

func timerDefects() []defect {
	return []defect{
		{"stores timers as ordinary messages", flaws{put: withoutTimers}, map[string]string{
			"Timer/LastCallWins": string(unwanted), "Timer/WhateverTheDueTimes": string(unwanted),
			"Timer/SameVersionAgain": string(unwanted), "Timer/AnotherClientHasTheLastWord": string(unwanted),
			"Timer/ThreeClientsSetOneName": string(unwanted), "Timer/ReplacesWhatIsOverdue": string(unwanted),
			"Timer/ReplacesBeforeAnyGroupExists": string(unwanted), "Timer/ReplacesWhatIsRetryingOrSnoozed": string(unwanted),
			"Timer/HandlerSetsItAgain": string(duplicated), "Timer/CancelRemovesDeadLetters": "is listed",
			"Timer/Names": string(unwanted), "Timer/Reschedule": string(unwanted), "Timer/ManyReplacements": string(unwanted),
			"Timer/SurvivesAnOutage": string(unwanted), "Schedule/CancelAndReplace": string(unwanted),
			randomRunCase: "after it was replaced",
		}},
		{"ignores cancel by name", flaws{cancel: func(ids []driver.ID) []driver.ID { return slices.DeleteFunc(slices.Clone(ids), driver.ID.IsTimer) }},
			map[string]string{"Timer/LastCallWins": string(unwanted), randomRunCase: "after it was cancelled by name"}},
		{"cancels a timer for any of its versions", cancelsWholeTimers(), saying(lost, "Timer/LastCallWins", randomRunCase)},
		{"replaces dead letters", flaws{put: cancelsTimersOn(func(topic string) string { return topic })}, saying(lost, "Timer/DeadLettersStay")},
		{"replaces timers across topics", flaws{put: cancelsTimersOn(strings.NewReplacer("_", ".").Replace)}, saying(lost, "Isolation/Timers")},

		{"counts a snooze", flaws{outcome: onSnooze(func(o *driver.Outcome) { o.Failures++ })},
			saying(miscounted, "Snooze/ForThatGroupAlone", "Snooze/OutlivesItsConsumer", randomRunCase)},
		{"forgets failures at a snooze", flaws{outcome: onSnooze(everyNth(5, func(o *driver.Outcome) { o.Failures = 0 }))},
			saying(duplicated, "Snooze/KeepsTheAttempt")},
		{"ends a snooze too soon", flaws{outcome: onSnooze(func(o *driver.Outcome) { o.At = time.Now().Add(time.Second).Truncate(time.Second) })},
			map[string]string{"Snooze/OutlivesItsConsumer": string(early), randomRunCase: string(duplicated)}},
		{"drops what is snoozed", flaws{outcome: onSnooze(func(o *driver.Outcome) { o.Action = driver.Done })},
			saying(lost, "Snooze/CancelReachesIt", "Schedule/EachOccurrenceOnce")},
		{"ignores cancel of what is snoozed", flaws{cancel: func([]driver.ID) []driver.ID { return nil }}, saying(unwanted, "Snooze/CancelReachesIt")},

		{"keeps no note", flaws{outcome: func(o *driver.Outcome) { o.Note = "" }}, saying(miscounted, "Schedule/RetriesKeepTheOccurrence")},
		{"keeps no dead occurrence", flaws{outcome: func(o *driver.Outcome) { o.Letter = nil }}, saying(lost, "Schedule/DeadOccurrence")},
	}
}

func groupDefects() []defect {
	with := func(f optionalFlaws) flaws { return flaws{optionalFlaws: f} }
	setPaused := func(f func(p driver.Pauser, topic, group string, paused bool) error) flaws {
		return with(optionalFlaws{setPaused: f})
	}
	stretch := func(by func(time.Duration) time.Duration) flaws {
		return with(optionalFlaws{reserve: func(r driver.Reservation) driver.Reservation {
			r.Span = by(r.Span)
			return r
		}})
	}
	ctx := context.Background()
	return []defect{
		{"ignores a pause", setPaused(func(driver.Pauser, string, string, bool) error { return nil }), map[string]string{
			"Pause/PresentConsumers": "after Pause", "Pause/LaterConsumers": string(unwanted), "Pause/RetriesAndRedrivesWait": "after Pause",
			"Pause/SurvivesAnOutage": "after Pause", "Pause/EndsWithItsGroup": "want ErrNoGroup", randomRunCase: "after Pause",
		}},
		{"never resumes", setPaused(func(p driver.Pauser, topic, group string, paused bool) error {
			if !paused {
				return nil
			}
			return p.SetPaused(ctx, topic, group, true)
		}), saying(lost, "Pause/PresentConsumers")},
		{"resumes alike topics", setPaused(func(p driver.Pauser, topic, group string, paused bool) error {
			return errors.Join(p.SetPaused(ctx, topic, group, paused), p.SetPaused(ctx, strings.ToLower(topic), group, paused))
		}), saying("after Pause", "Isolation/Pauses")},
		{"takes a pause for a lost claim", flaws{status: replaceStatus(driver.Paused, driver.Lost)},
			saying("ended a running handler", "Pause/FetchedMessagesWait")},

		{"lets reservations overlap", stretch(func(d time.Duration) time.Duration { return d / 10 }), map[string]string{
			"Rate/WholeGroup": string(tooFast), "Rate/RetriesCount": string(tooFast), "Rate/MoreConsumersThanPartitions": string(tooFast),
			"Rate/ReservationsNeverOverlap": "reservation 2", randomRunCase: string(tooFast),
		}},
		{"is a quarter over the rate", stretch(func(d time.Duration) time.Duration { return d * 4 / 5 }), saying(tooFast, "Rate/WholeGroup")},
		{"gives a consumer a third of the rate", stretch(func(d time.Duration) time.Duration { return 3 * d }),
			saying("under 80%", "Rate/OnlyOneConsumerIsFree", "Rate/MoreConsumersThanPartitions")},
		{"reaches 70% of the rate", stretch(func(d time.Duration) time.Duration { return d * 10 / 7 }), saying("under 80%", "Rate/WholeGroup")},
		{"keeps a backlog in the consumer", wrapping(func(c client) client { return hoardingClient{c} }),
			saying("still due", "Rate/BacklogStaysInTheBroker")},

		{"never says that a claim is redelivered", with(optionalFlaws{hidesRedelivery: true}),
			saying(uncontained, "Poison/SparesTheMessagesBesideIt", "Poison/AmongSeveralProcesses", randomRunCase)},
		{"blames the messages beside a poison one", flaws{outcome: func(o *driver.Outcome) {
			if o.Claim.Redelivered && o.Action == driver.Done {
				o.Action = driver.Bury
			}
		}}, saying(unwanted, "Poison/SparesTheMessagesBesideIt", "Poison/AmongSeveralProcesses")},
		{"deletes no entry", with(optionalFlaws{keepsStarts: true}),
			map[string]string{"Poison/OneKillSlowsNothing": "handlers at once", "Poison/StartsAreKept": "has the entries"}},
		{"takes an outage for a crash", flaws{status: loseAfterAGap(shortLease), outcome: replaceAction(driver.Release, driver.Bury)},
			saying("is listed", "Poison/CutConnectionsAreNoCrashes")},

		{"creates no group", with(optionalFlaws{createsNoGroups: true}), saying("want the groups", "Groups/CreateGroup")},
		{"answers no ping", with(optionalFlaws{ping: func(error) error { return errBrokerDown }}), saying("Ping", "Admin/Ping")},
		{"answers a ping by itself", with(optionalFlaws{ping: func(error) error { return nil }}),
			saying("Ping succeeded", "Recover/CallsReturnByTheirDeadline")},
		{"drops options", wrapping(func(c client) client { return forgetfulClient{c} }), map[string]string{
			"Groups/OnReady": "OnReady has said", "Recover/OnReadyThroughOutages": "OnReady has said",
			"Retry/OnDead": string(lost), "Retry/HandlerTimeout": string(lost),
		}},
		{"gives the due time for each At", wrapping(func(c client) client { return dueAtClient{c} }), saying("Delivery.At", "Retry/DeliveryAt")},
	}
}

func withoutTimers(_ driver.Backend, _ string, records []driver.Record) []driver.Record {
	records = slices.Clone(records)
	for i := range records {
		records[i].Timer = driver.ID{}
	}
	return records
}

// cancelsTimersOn cancels each timer that is set, by name, on a topic that follows from its own.
func cancelsTimersOn(victim func(topic string) string) putFlaw {
	return func(b driver.Backend, topic string, records []driver.Record) []driver.Record {
		for _, r := range records {
			if r.Timer.IsTimer() {
				_ = b.Cancel(context.Background(), victim(topic), []driver.ID{r.Timer}) // memory does not fail
			}
		}
		return records
	}
}

func cancelsWholeTimers() flaws {
	var timerOf sync.Map
	return flaws{
		put: dropIf(func(r driver.Record) bool {
			if r.Timer.IsTimer() {
				timerOf.Store(r.ID, r.Timer)
			}
			return false
		}),
		cancel: func(ids []driver.ID) (widened []driver.ID) {
			for _, id := range ids {
				timer, _ := timerOf.LoadOrStore(id, id)
				widened = append(widened, timer.(driver.ID))
			}
			return widened
		},
	}
}

func onSnooze(tamper func(*driver.Outcome)) func(*driver.Outcome) {
	return func(o *driver.Outcome) {
		if o.Action == driver.Retry && o.Failures == o.Claim.Failures {
			tamper(o)
		}
	}
}

// loseAfterAGap says that a claim is lost if none has been renewed for a while.
func loseAfterAGap(gap time.Duration) func(driver.Status) driver.Status {
	var mu sync.Mutex
	var last time.Time
	return func(s driver.Status) driver.Status {
		mu.Lock()
		defer mu.Unlock()
		if !last.IsZero() && time.Since(last) > gap {
			s = driver.Lost
		}
		last = time.Now()
		return s
	}
}

// hoardingClient takes a whole backlog at once, and has it wait for its turn in the handlers.
type hoardingClient struct{ client }

func (h hoardingClient) Consume(ctx context.Context, topic string, handle delay.Handler, opts ...delay.ConsumeOption) error {
	turns := time.NewTicker(time.Second / 2)
	defer turns.Stop()
	return h.client.Consume(ctx, topic, func(handling context.Context, d delay.Delivery) error {
		if d.Group == "slow" {
			select {
			case <-turns.C:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return handle(handling, d)
	}, append(opts, delay.Rate(1e6, time.Second), delay.Concurrency(1000))...)
}

// forgetfulClient consumes in the group that most cases use, and with no other option.
type forgetfulClient struct{ client }

func (f forgetfulClient) Consume(ctx context.Context, topic string, handle delay.Handler, _ ...delay.ConsumeOption) error {
	return f.client.Consume(ctx, topic, handle, delay.Group("g"))
}

type dueAtClient struct{ client }

func (c dueAtClient) Consume(ctx context.Context, topic string, handle delay.Handler, opts ...delay.ConsumeOption) error {
	return c.client.Consume(ctx, topic, func(ctx context.Context, d delay.Delivery) error {
		d.At = d.ID.Due()
		return handle(ctx, d)
	}, opts...)
}
