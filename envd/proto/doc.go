// Package proto holds the messages and services of E2B's envd protocol. Names
// and field numbers are fixed by the SDKs.
package proto

//go:generate sh -c "protoc --plugin=protoc-gen-go=`go tool -n protoc-gen-go` --plugin=protoc-gen-connect-go=`go tool -n protoc-gen-connect-go` --go_out=paths=source_relative:. --connect-go_out=paths=source_relative,package_suffix=:. processpb/process.proto filesystempb/filesystem.proto"
