// A 3 x 3 plate with a square hole, whose diagonal is 1.
coarse = 0.2;
fine = 0.03;
For i In {0:3}
  angle = i * Pi / 2;
  Point(1 + i) = {0.5 * Cos(angle), 0.5 * Sin(angle), 0, fine};
  Point(11 + 2 * i) = {1.5 * Cos(angle), 1.5 * Sin(angle), 0, coarse};
  Point(12 + 2 * i) = {1.5 * (Cos(angle) - Sin(angle)), 1.5 * (Cos(angle) + Sin(angle)), 0, coarse};
EndFor
For i In {0:3}
  Line(1 + i) = {1 + i, 1 + (i + 1) % 4};
EndFor
For i In {0:7}
  Line(11 + i) = {11 + i, 11 + (i + 1) % 8};
EndFor
Curve Loop(1) = {11:18};
Curve Loop(2) = {1:4};
Plane Surface(1) = {1, 2};

Physical Surface("plate") = {1};
Physical Curve("hole") = {1:4};
Physical Curve("edges") = {11:18};
Physical Point("left and right") = {11, 15};
Physical Point("top and bottom") = {13, 17};
