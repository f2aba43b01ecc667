package config

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"

	"github.com/anydelay/anydelay/internal/move"
)

var (
	variablePattern = regexp.MustCompile(`\$\{([A-Za-z_]\w*)(:-[^}]*)?\}`)
	// A whole part of the URL in the shape of $NAME is a mistyped variable, not a password.
	unbracedPattern = regexp.MustCompile(`(^|[:/=@])\$[A-Z_][A-Z0-9_]*($|[:/@?&])`)
	pathEscaper     = strings.NewReplacer("%", "%25", "?", "%3F", "#", "%23")
)

// expand replaces ${NAME} and ${NAME:-default} in a URL. A variable's value is
// escaped for its place in the URL, so a password may hold any character.
func expand(template string, lookup func(string) (string, bool)) (string, error) {
	// With the variables masked, the template keeps its length, and only its literal punctuation is left.
	masked := variablePattern.ReplaceAllStringFunc(template, func(ref string) string { return strings.Repeat("x", len(ref)) })
	if strings.Contains(masked, "${") {
		return "", errors.New(`a "${" starts neither ${NAME} nor ${NAME:-default}; write a literal "$" as %24`)
	}
	if unbracedPattern.MatchString(masked) {
		return "", errors.New(`a variable needs braces, as in ${NAME}; write a literal "$" as %24`)
	}

	var expanded strings.Builder
	done := 0
	for _, match := range variablePattern.FindAllStringSubmatchIndex(template, -1) {
		from, to, name := match[0], match[1], template[match[2]:match[3]]
		value, isSet := lookup(name)
		switch hasDefault := match[4] >= 0; {
		case value == "" && hasDefault:
			value = template[match[4]+len(":-") : match[5]]
		case !isSet:
			return "", fmt.Errorf("the environment variable %s is not set", name)
		default:
			start, end := urlAround(template, masked, from)
			value = escape(value, masked[start:from], masked[to:end])
		}
		expanded.WriteString(template[done:from] + value)
		done = to
	}
	return strings.TrimSpace(expanded.String() + template[done:]), nil
}

// urlAround returns the bounds of the URL that has a position, in a template that may be "NEW from OLD".
func urlAround(template, masked string, position int) (start, end int) {
	for _, at := range move.Separator.FindAllStringIndex(masked, -1) {
		switch next := template[at[1]:]; {
		case !hasKnownScheme(next) && !strings.HasPrefix(next, "${"):
		case at[1] <= position:
			start = at[1]
		default:
			return start, at[0]
		}
	}
	return start, len(masked)
}

// escape escapes a value that stands between two pieces of a URL.
func escape(value, before, after string) string {
	scheme, authority, hasAuthority := strings.Cut(before, "://")
	restOfUser, _, inUser := strings.Cut(after, "@")
	switch {
	case strings.Contains(before, "?"):
		if parameter := before[strings.LastIndexAny(before, "?&"):]; strings.Contains(parameter, "=") {
			return escapeAll(value)
		}
		return value // whole parameters
	case hasAuthority && inUser:
		if user, password, isPair := strings.Cut(value, ":"); isPair && !strings.Contains(authority+restOfUser, ":") {
			return escapeAll(user) + ":" + escapeAll(password)
		}
		return escapeAll(value)
	case strings.Contains(scheme, ":") || strings.Contains(authority, "/"):
		return pathEscaper.Replace(value)
	default:
		return value // hosts, or a whole URL
	}
}

func escapeAll(value string) string { return strings.ReplaceAll(url.QueryEscape(value), "+", "%20") }
