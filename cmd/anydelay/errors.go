package main

import (
	"errors"
	"strconv"
	"strings"
	"unicode/utf8"

	_ "github.com/anydelay/anydelay/backends/all"
	"github.com/anydelay/anydelay/delay"
	"github.com/anydelay/anydelay/internal/cli/config"
	"github.com/anydelay/anydelay/internal/shared/brokerurl"
)

// exitCode tells wrong usage or input from a failure.
func exitCode(err error) int {
	if errors.Is(err, delay.ErrInvalid) {
		return exitUsage
	}
	return exitFailure
}

// formatError returns an error's text for the terminal, with any password from the arguments hidden.
func formatError(err error, args []string) string {
	text := strings.ReplaceAll(err.Error(), delay.ErrInvalid.Error()+": ", "")
	for _, arg := range args {
		if name, value, found := strings.Cut(arg, "="); found && flagPattern.MatchString(name) {
			arg = value
		}
		for _, broker := range config.Split(arg) {
			text = hidePassword(text, broker)
		}
	}
	return text
}

// hidePassword hides the password of a URL or connection string that was given in
// the wrong place, and which an error therefore quotes, whole or cut short.
func hidePassword(text, arg string) string {
	redacted := brokerurl.Redact(arg)
	if redacted == arg || !strings.ContainsAny(arg, ":= ") {
		return text // a word with a mere "@" is a file's name or an address
	}
	commonPrefix := 0
	for commonPrefix < min(len(arg), len(redacted)) && arg[commonPrefix] == redacted[commonPrefix] {
		commonPrefix++
	}
	// The search begins just before the secret, since an error may leave out a flag's letters.
	from := max(commonPrefix-len("://"), 0)
	for from > 0 && !utf8.RuneStart(arg[from]) {
		from--
	}
	quoted := strconv.Quote(arg[from:])
	for _, spelling := range []string{quoted[1 : len(quoted)-1], arg[from:]} {
		text = strings.ReplaceAll(text, spelling, redacted[from:])
		for end := min(len(spelling)-1, len(text)); end > commonPrefix-from; end-- {
			if cutShort := spelling[:end] + `"`; strings.Contains(text, cutShort) {
				text = strings.ReplaceAll(text, cutShort, redacted[from:]+`"`)
				break
			}
		}
	}
	return text
}
