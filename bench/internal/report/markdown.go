package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Targets returns the tables of targets, and the list of what peers do better.
func (rs Results) Targets() string {
	rows := [][]string{{"Suite", "What", "Target", "Measured", "Range of rounds", "Outcome"}}
	for _, t := range targets {
		v := t.judge(rs.run(t.suite))
		claim, spread := t.claim, ""
		if v.against != "" {
			claim += " (" + v.against + ")"
		}
		if v.low != v.high {
			spread = figure(v.low) + " to " + figure(v.high)
		}
		rows = append(rows, []string{t.suite, claim, t.bound.text, figure(v.value), spread, v.outcome})
	}
	return "## Targets\n\n" + table(rows) + "\n## Under load\n\n" + rs.underLoad() + "\n## Where a peer wins\n\n" + rs.peersWins()
}

func (rs Results) peersWins() string {
	rows := [][]string{{"Suite", "What", "Peer", "Its figure", "anydelay's"}}
	for _, run := range rs {
		run = rs.run(run.Suite)
		for _, c := range columns {
			if c.metric == Timer {
				continue // the timer is a baseline, which no contender can win
			}
			own := median(run.contender(Anydelay).Rounds[c.metric])
			for _, peer := range run.peers() {
				if theirs := median(peer.Rounds[c.metric]); c.metric.beats(theirs, own) {
					rows = append(rows, []string{run.Suite, c.title, peer.Name + peer.caveat(), figure(theirs), figure(own)})
				}
			}
		}
	}
	if len(rows) == 1 {
		return "No peer has a better median in any measurement.\n"
	}
	return table(rows)
}

func (c *Contender) caveat() string {
	switch {
	case c.wasEarly():
		return " (fires early)"
	case c.AtMostOnce:
		return " (at most once)"
	}
	return ""
}

// markdown returns all that is generated. plot is the plot's address.
func (rs Results) markdown(plot string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "![Rates and lateness of anydelay and its peers](%s)\n\n%s\n## Medians\n", plot, rs.Targets())
	runs := [][]string{{"Suite", "Server", "Began (UTC)", "Took (s)", "Command, in `bench`", "Machine"}}
	for _, run := range rs {
		if !isUnderLoad(run.Suite) {
			fmt.Fprintf(&b, "\n### %s\n\n%s", run.Suite, run.medians())
		}
		runs = append(runs, []string{
			run.Suite, run.Server, run.Began.UTC().Format("2006-01-02 15:04"), fmt.Sprint(run.Seconds), "`" + run.Command + "`", run.Machine,
		})
	}
	fmt.Fprintf(&b, "\n## Runs\n\n%s", table(runs))
	if peers := rs.peerSettings(); len(peers) > 1 {
		fmt.Fprintf(&b, "\n%s", table(peers))
	}
	return b.String()
}

func (r Run) failure(subject string) string {
	return subject + " failed, so it has no figures:\n\n    " + strings.ReplaceAll(r.Error, "\n", "\n    ") + "\n"
}

func (r Run) medians() string {
	if r.Error != "" {
		return r.failure("The run")
	}
	measured := slices.DeleteFunc(slices.Clone(columns), func(col column) bool {
		return !slices.ContainsFunc(r.Contenders, func(c *Contender) bool { return len(c.Rounds[col.metric]) > 0 })
	})
	rows := [][]string{{""}}
	for _, col := range measured {
		rows[0] = append(rows[0], col.title)
	}
	for _, c := range r.Contenders {
		row := []string{c.Name}
		for _, col := range measured {
			row = append(row, figure(median(c.Rounds[col.metric])))
		}
		rows = append(rows, row)
	}
	return table(rows)
}

func (rs Results) peerSettings() [][]string {
	rows := [][]string{{"Peer", "Version", "Settings"}}
	for _, run := range rs {
		for _, peer := range run.peers() {
			var settings []string
			for _, name := range slices.Sorted(maps.Keys(peer.Settings)) {
				settings = append(settings, fmt.Sprintf("`%s=%d`", name, peer.Settings[name]))
			}
			row := []string{peer.Name, peer.Version, cmp.Or(strings.Join(settings, " "), "none")}
			if !slices.ContainsFunc(rows, func(earlier []string) bool { return slices.Equal(earlier, row) }) {
				rows = append(rows, row)
			}
		}
	}
	return rows
}

// table lays out rows, of which the first is the heading.
func table(rows [][]string) string {
	var b strings.Builder
	for _, row := range slices.Insert(rows, 1, slices.Repeat([]string{"---"}, len(rows[0]))) {
		for _, cell := range row {
			b.WriteString("| " + strings.ReplaceAll(cell, "|", `\|`) + " ")
		}
		b.WriteString("|\n")
	}
	return b.String()
}
