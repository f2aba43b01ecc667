// Package marks keeps the Cancel and Named promises on brokers that can neither
// delete nor overwrite a record.
//
// Every published copy of a message carries an [envelope.Stamp]. A mark is an ID and
// a stamp, appended to a log that all consumers of the topic read, and it withdraws
// the copies of that ID which have a lower stamp. A named copy's mark has the copy's
// stamp. It is written after the broker has stored the copy, so that a crash between
// the two cannot lose the last call's copy. A cancel is a mark with a new stamp and no copy.
//
// On an unnamed ID, a mark also withdraws the copies that another process stamps in
// the next ten minutes, so that clock skew cannot defeat a cancel.
//
// A timer's marks have the timer's ID, and withdraw all its versions that have a lower stamp. They
// are in logs of their own, which keep them for some days: see [TimerSpan].
//
// A topic has five logs of marks, called tiers. docs/formats.md explains them, under "Marks".
package marks
