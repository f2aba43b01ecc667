package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	netmail "net/mail"
	"strconv"
	"strings"

	"github.com/wneessen/go-mail"
)

type sendFunc func(context.Context, *mail.Msg) error

// compose leaves the headers to the library, which encodes them. Pasted into a
// header, a subject with a line break would start a header of its own.
func compose(from *netmail.Address, e email) (*mail.Msg, error) {
	msg := mail.NewMsg()
	msg.FromMailAddress(from)
	msg.Subject(e.Subject)
	msg.SetMessageIDWithValue(e.revision + from.Address[strings.LastIndex(from.Address, "@"):])
	msg.SetBodyString(mail.TypeTextPlain, e.Body)
	return msg, msg.To(e.To)
}

func printMessage(_ context.Context, msg *mail.Msg) error {
	var text bytes.Buffer // printed in one piece, since handlers run at once
	if _, err := msg.WriteTo(&text); err != nil {
		return err
	}
	_, err := fmt.Printf("%s\n\n", &text)
	return err
}

// smtpSender uses STARTTLS where the server offers it, and insists on it before it logs in.
func smtpSender(addr, user, password string, extra ...mail.Option) (sendFunc, error) {
	host, portText, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, err
	}
	port, err := strconv.Atoi(portText)
	if err != nil {
		return nil, fmt.Errorf("port %q is not a number", portText)
	}
	opts := []mail.Option{mail.WithPort(port), mail.WithTLSPolicy(mail.TLSOpportunistic)}
	if user != "" {
		opts = append(opts, mail.WithTLSPolicy(mail.TLSMandatory),
			mail.WithSMTPAuth(mail.SMTPAuthAutoDiscover), mail.WithUsername(user), mail.WithPassword(password))
	}
	client, err := mail.NewClient(host, append(opts, extra...)...)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, msg *mail.Msg) error {
		err := client.DialAndSendWithContext(ctx, msg)
		if msg.IsDelivered() {
			return nil // a failed QUIT is no reason to send it again
		}
		return err
	}, nil
}

// isPermanentRejection reports a 5xx answer to this e-mail. Anything else is worth
// another try: a 4xx answer, a server that is down, a wrong login.
func isPermanentRejection(err error) bool {
	refusal, ok := errors.AsType[*mail.SendError](err)
	return ok && refusal.ErrorCode() >= 500
}
