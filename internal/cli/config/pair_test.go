package config

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/anydelay/anydelay/delay/driver"
	"github.com/anydelay/anydelay/internal/move"
)

const pairs = `use: ${USE}
brokers:
  new: kafka://me:${SECRET}@a?sasl=plain
  old.eu: redis://:${SECRET}@b
  names: new from old.eu
  urls: kafka://${HOSTS}?namespace=n from amqp://me:${SECRET}@${HOSTS}
  loop: loop from new
  odd: mysql://me:${SECRET}@c
`

func inEachPlace(ref string, test func(Sources)) {
	for _, variable := range []string{"flag", BrokerVariable, "USE"} {
		vars := env{"SECRET": "hunter2 from redis://x", "HOSTS": "h:1,i:2", variable: ref}
		test(Sources{Broker: vars["flag"], LookupEnv: vars.lookup})
	}
}

func TestTwoBrokers(t *testing.T) {
	inFolderWith(t, map[string]string{DefaultPath: pairs, "notes from today": ""})
	const (
		secret    = "hunter2%20from%20redis%3A%2F%2Fx"
		newURL    = "kafka://me:" + secret + "@a?sasl=plain"
		oldURL    = "redis://:" + secret + "@b"
		ofConfig  = newURL + "|" + oldURL
		oneBroker = ""
	)
	for ref, want := range map[string]struct{ urls, shown string }{
		"new from old.eu":       {ofConfig, "new from old.eu"},
		"NEW  From\told.eu":     {ofConfig, "new from old.eu"},
		"names":                 {ofConfig, "names"},
		"urls":                  {"kafka://h:1,i:2?namespace=n|amqp://me:" + secret + "@h:1,i:2", "urls"},
		"sqlite:a from old.eu":  {"sqlite:a|" + oldURL, "sqlite:a from old.eu"},
		"new from sqlite:a b.c": {newURL + "|sqlite:a b.c", "new from sqlite:a b.c"},

		"redis://:hunter2@a from amqp://me:hunter2@b": {"redis://:hunter2@a|amqp://me:hunter2@b", "redis://:xxxxx@a from amqp://me:xxxxx@b"},
		"sqlite:saved from monday.db from new":        {"sqlite:saved from monday.db|" + newURL, "sqlite:saved from monday.db from new"},
		"sqlite:saved from monday.db":                 {oneBroker, "sqlite:saved from monday.db"},
		"sqlite:notes from today":                     {oneBroker, "sqlite:notes from today"},
		"redis://:hunter2 from me@a":                  {oneBroker, "redis://:xxxxx@a"},
	} {
		inEachPlace(ref, func(s Sources) {
			got, err := s.Choose()
			if want.urls == oneBroker {
				want.urls = ref
			}
			urls := move.Split(got.URL)
			if err != nil || strings.Join(urls, "|") != want.urls || len(got.Each()) != len(urls) || got.String() != want.shown {
				t.Errorf("%q: got %s with the URLs %q, and %v", ref, got, urls, err)
			}
		})
	}
}

func TestWrongPairNamesTheCauseAndNoPassword(t *testing.T) {
	inFolderWith(t, map[string]string{DefaultPath: pairs})
	for ref, cause := range map[string]string{
		"sqlite:a from olf":                    `OLD of "NEW from OLD": it is not a URL, and anydelay.yaml names only new, old.eu`,
		"nwe from old.eu":                      `NEW of "NEW from OLD": it is not a URL`,
		"sqlite:a from localhost:6379":         "none of the known schemes",
		"sqlite:a from mysql://me:hunter2@h":   "none of the known schemes",
		"sqlite:a from odd":                    "none of the known schemes",
		"new from SASL_SSL://me:hunter2@h":     "write kafka://",
		"new from me:hunter2@h":                "none of the known schemes",
		"redis://h?password=a from hunter2":    "write a space as %20",
		"new from old.eu from sqlite:a":        "3 brokers",
		"names from sqlite:a":                  `broker "names" is itself "NEW from OLD"`,
		"loop":                                 `broker "loop" is itself`,
		"new from h,password=hunter2,ssl=True": "connection string",
	} {
		inEachPlace(ref, func(s Sources) {
			if _, err := s.Choose(); !errors.Is(err, driver.ErrInvalid) || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("%q: got %v, want %s", ref, err, cause)
			}
		})
	}
}

func TestSeveralTakesAPairApart(t *testing.T) {
	inFolderWith(t, map[string]string{DefaultPath: "brokers:\n  both: b from a\n  a: sqlite:a\n  b: sqlite:b\n  more: sqlite:c from a"})
	if got, err := (Sources{LookupEnv: env{}.lookup}).Several(nil); err != nil || fmt.Sprint(got) != "[a b sqlite:c]" {
		t.Errorf("got %v, %v", got, err)
	}
}
