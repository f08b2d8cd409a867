// Each program is built with this file, and ends at its first error.
package main

import "log"

const records = 3

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
