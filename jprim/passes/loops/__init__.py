"""The pass that rearranges recurrent scans."""
