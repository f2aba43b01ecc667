package engine

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/anydelay/anydelay/internal/testkit/broker"
)

const toolsDir = "/tools"

// unneeded names the large folders of an installation that no broker reads.
var unneeded = []string{"jmods", "include", "man", "doc", "perl5", "conda-meta"}

// importImage makes an image of a release as this machine has it: the same files
// at the same paths, the libraries that they load, and BusyBox for a shell.
func (d daemon) importImage(ctx context.Context, release broker.Release) error {
	installed, err := release.Install(ctx)
	if err != nil {
		return err
	}
	path := strings.Join(append(installed.Path, toolsDir), ":")
	cmd := d.docker(ctx, "import", "--change", `ENV PATH="`+path+`"`, "-", imagePrefix+release.Name+":"+release.Version)
	content, archive := io.Pipe()
	defer content.Close()
	cmd.Stdin = content
	written := make(chan error, 1)
	go func() {
		err := writeImage(ctx, archive, d.program("busybox"), installed, release.ImageHome())
		archive.CloseWithError(err)
		written <- err
	}()
	err = run(cmd)
	content.Close()
	return errors.Join(<-written, err)
}

func writeImage(ctx context.Context, w io.Writer, busybox string, installed broker.Installation, home string) error {
	image := &image{archive: tar.NewWriter(w), added: map[string]bool{}}
	for _, file := range append(installed.Files, busybox) {
		if err := image.addTree(file); err != nil {
			return err
		}
	}
	for _, library := range loadedLibraries(ctx, image.programs) {
		if _, err := image.addPath(library); err != nil {
			return err
		}
	}
	applets, err := exec.CommandContext(ctx, busybox, "--list").Output()
	if err != nil {
		return err
	}
	links := map[string]string{"/bin/sh": busybox, "/usr/bin/env": busybox}
	for _, applet := range strings.Fields(string(applets)) {
		links[filepath.Join(toolsDir, applet)] = busybox
	}
	if installed.Home != "" {
		links[home] = installed.Home
	}
	for name, target := range links {
		err = errors.Join(err, image.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}))
	}
	if !image.added["/tmp"] { // an installation may be there
		err = errors.Join(err, image.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "/tmp", Mode: 0o1777}))
	}
	return errors.Join(err, image.archive.Close())
}

// An image is an archive of this machine's files.
type image struct {
	archive  *tar.Writer
	added    map[string]bool
	programs []string // executables and libraries
}

// addTree adds a file or a whole folder, and the files that its links lead to.
func (m *image) addTree(root string) error {
	root, err := m.addPath(root)
	if err != nil {
		return err
	}
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && slices.Contains(unneeded, entry.Name()) && filepath.Dir(path) == root {
			return filepath.SkipDir
		}
		if _, err := os.Stat(path); err != nil {
			return nil //nolint:nilerr // a link that leads nowhere is left out
		}
		_, err = m.addPath(path)
		return err
	})
}

// addPath adds a file, and every folder and link on its path. It returns the path with all links resolved.
func (m *image) addPath(path string) (string, error) {
	if path == "/" {
		return path, nil
	}
	parent, name := filepath.Split(strings.TrimSuffix(path, "/")) // not cleaned: ".." after a link is the target's parent
	parent, err := m.addPath(parent)
	if err != nil {
		return "", err
	}
	path = filepath.Join(parent, name)
	target, _ := os.Readlink(path) // empty unless it is a link
	if err := m.addEntry(path, target); err != nil || target == "" {
		return path, err
	}
	if !filepath.IsAbs(target) {
		target = parent + "/" + target
	}
	return m.addPath(target)
}

func (m *image) addEntry(path, target string) error {
	if m.added[path] || path == "/" {
		return nil
	}
	m.added[path] = true
	info, err := os.Lstat(path)
	if err != nil {
		return err
	}
	header, err := tar.FileInfoHeader(info, target)
	if err != nil {
		return err
	}
	header.Name = path
	if err := m.archive.WriteHeader(header); err != nil || !info.Mode().IsRegular() {
		return err
	}
	if info.Mode()&0o100 != 0 || strings.Contains(info.Name(), ".so") {
		m.programs = append(m.programs, path)
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(m.archive, file)
	return err
}

var libraryLine = regexp.MustCompile(`(/\S+) \(0x`)

func loadedLibraries(ctx context.Context, programs []string) []string {
	output, _ := exec.CommandContext(ctx, "ldd", programs...).Output() // fails for the scripts among them
	var libraries []string
	for _, match := range libraryLine.FindAllSubmatch(output, -1) {
		library := string(match[1])
		libraries = append(libraries, library)
		if dir, name := filepath.Split(library); name == "libc.so.6" {
			libraries = append(libraries, dir+"libpthread.so.0") // for Kafka's zstd, which is in a jar, where ldd cannot see it
		}
	}
	return libraries
}
