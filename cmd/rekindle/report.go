package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"rekindle/bench/report"
)

// reportFlags say where a benchmark's report goes.
type reportFlags struct {
	json, csv bool
	out       []string
}

func (f *reportFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&f.json, "json", false, "print JSON")
	flags.BoolVar(&f.csv, "csv", false, "print CSV")
	flags.StringArrayVarP(&f.out, "out", "o", nil, "also save the report as `FILE`.html, .md, .csv, .json or .txt, or its plot as .svg or .png; may be repeated")
	cmd.MarkFlagsMutuallyExclusive("json", "csv")
}

// check refuses, before the work is done, a file that cannot be written or that is one of the inputs.
func (f *reportFlags) check(inputs ...string) error {
	for _, path := range f.out {
		if err := report.CheckPath(path, inputs); err != nil {
			return fmt.Errorf("--out: %w", err)
		}
	}
	return nil
}

func (f *reportFlags) write(cmd *cobra.Command, reports ...report.Report) error {
	format := report.Text
	if f.json {
		format = report.JSON
	} else if f.csv {
		format = report.CSV
	}
	err := report.Write(cmd.OutOrStdout(), format, reports...)
	for _, path := range f.out {
		err = errors.Join(err, report.Save(path, reports...))
	}
	return err
}

func newReportCommand() *cobra.Command {
	var output reportFlags
	cmd := &cobra.Command{
		Use:     "report SAVED.json...",
		Short:   "Write saved replay and sweep results in another format, or several as one page",
		Example: "  rekindle report states.json sizing.json sweep.json --out report.html",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, paths []string) error {
			if err := output.check(paths...); err != nil {
				return err
			}
			var reports []report.Report
			for _, path := range paths {
				r, err := report.Load(path)
				if err != nil {
					return err
				}
				reports = append(reports, r)
			}
			return output.write(cmd, reports...)
		},
	}
	output.addTo(cmd)
	return cmd
}
