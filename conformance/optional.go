package conformance

import "github.com/anydelay/anydelay/delay/driver"

// findOptional returns an optional interface of the backend behind one of the namespace's shared clients.
func findOptional[Optional any](c *check, index int) (Optional, error) {
	c.Helper()
	shared, err := c.sharedClient(Config{Namespace: c.namespace}, index)
	c.must("Open", err)
	optional, err := driver.As[Optional](shared.backend)
	if c.harness.RequireOptional {
		c.must("the harness has RequireOptional", err)
	}
	return optional, err
}

// needsOptional skips the case if the backend lacks an optional interface.
func needsOptional[Optional any](c *check) {
	c.Helper()
	if _, err := findOptional[Optional](c, 0); err != nil {
		c.Skipf("%v", err)
	}
}

// hasOptional is needsOptional for a part of a case.
func hasOptional[Optional any](c *check) bool {
	c.Helper()
	_, err := findOptional[Optional](c, 0)
	if err != nil {
		c.Logf("a part is left out: %v", err)
	}
	return err == nil
}

// twoOptionals returns the interface on two connections, for what no call of a client shows.
func twoOptionals[Optional any](c *check) (both [2]Optional) {
	c.Helper()
	for i := range both {
		var err error
		if both[i], err = findOptional[Optional](c, i); err != nil {
			c.Skipf("%v", err)
		}
	}
	return both
}

// needing makes each of the cases need an optional interface.
func needing[Optional any](cases []testCase) []testCase {
	for i, tc := range cases {
		cases[i].run = func(c *check) {
			needsOptional[Optional](c)
			tc.run(c)
		}
	}
	return cases
}
